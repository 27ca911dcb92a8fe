// When mhc_pre_backward must repeat in float64 the dot product of a stream with grad.h_in.
#pragma once

namespace tilewright::mhc {

/// Whether a sum of float32 products overflowed, or may have lost to underflow something that the
/// token's normalising `factor` would bring back into range. The usual norm_eps keeps the factor
/// at most 1000, so a gradient of zeros is not repeated.
constexpr bool needs_float64(double dot, float factor) {
  const double size = dot < 0 ? -dot : dot;
  const bool is_finite = size < 0x1p1000;
  return !is_finite || (size < 0x1p-100 && factor > 0x1p12F);
}

}  // namespace tilewright::mhc
