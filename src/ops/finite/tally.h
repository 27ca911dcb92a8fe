// What the gradient kernels of both back ends compute for a chunk, and what they multiply it by.
#pragma once

#include "core/arithmetic.h"

namespace tilewright::finite {

struct Counts {
  int64_t nans = 0;
  int64_t infs = 0;
};

/// A chunk's squares are first summed in float32. We keep that sum if it is finite and at least
/// this large, because any squares that underflowed are then too small to change it.
inline constexpr float least_trusted_sum = 0x1p-100F;

/// Float64 elements are multiplied by `whole`, and narrower ones by `first` and then by `second`.
struct Factor {
  double whole;
  float first;
  float second;
};

constexpr Factor unscaling(float inv_scale) { return {inv_scale, inv_scale, 1}; }

/// The norm of float32 values can be so large that their factor is too small for one float32.
constexpr Factor clipping(double norm, double max_norm) {
  const double ratio = max_norm / (norm + 1e-6);
  if (ratio >= 1) return {1, 1, 1};
  if (ratio < 0x1p-100) return {ratio, static_cast<float>(ratio * 0x1p64), 0x1p-64F};
  return {ratio, static_cast<float>(ratio), 1};
}

}  // namespace tilewright::finite
