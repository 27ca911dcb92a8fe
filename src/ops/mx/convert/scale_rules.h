// How the quantisers of every back end choose scales.
#pragma once

#include <algorithm>
#include <limits>

#include "ops/mx/format/mx_format.h"

namespace tilewright::mx {

inline constexpr int float_mantissa_bits = 23;
inline constexpr int float_one = 1 << float_mantissa_bits;
inline constexpr int float_infinity = 0x7f800000;

/// The largest finite value of a narrow format.
constexpr float largest_value(FloatFormat format) {
  const std::uint32_t one = 1U << format.mantissa_bits;
  const std::uint32_t significand = one + (format.max_code() % one);
  return static_cast<float>(significand << format.max_exponent()) / static_cast<float>(one);
}

/// The scale byte of a block that holds a NaN or an Inf.
constexpr int nan_byte(ScaleType type) {
  switch (type) {
    case ScaleType::e8m0: return nan_scale;
    case ScaleType::e4m3: return 0x7f;
  }
  __builtin_unreachable();
}

// ---- Scales that are powers of two

/// The number to add to the bits of a block's largest magnitude. The sum carries into the exponent
/// exactly when the scale rounds up.
constexpr int scale_carry(FloatFormat element, ScaleRounding rounding) {
  const int last_place = float_one >> element.mantissa_bits;
  const int largest_mantissa = static_cast<int>(element.max_code()) * last_place % float_one;
  switch (rounding) {
    case ScaleRounding::floor: return 0;
    case ScaleRounding::ceil: return float_one - 1;
    case ScaleRounding::rceil: return float_one - 1 - largest_mantissa;
    case ScaleRounding::even: return last_place / 2;
  }
  __builtin_unreachable();
}

// ---- e4m3 scales under a tensor scale
//
// These follow compressed-tensors step by step, since each rounding can change a byte. Its *global
// scale* takes a matrix's values into the range of the blocks, and the tensor scale takes them
// back.

/// Up to the first of these a block scale would round to zero, so the second takes its place.
inline constexpr float largest_zero_scale = 0x1p-10F;
inline constexpr float zero_block_scale = 0.125F;

struct GlobalScale {
  float value = 1;

  /// Whether the steps that would round to the input's dtype stay in float32 for this matrix.
  bool in_float32 = false;
};

/// The largest product of an element and a block scale.
constexpr float scaled_range(MXFormat format) {
  return largest_value(describe(format).element) * largest_value(formats::e4m3);
}

/// The global scale that takes `largest`, the largest magnitude in the finite blocks of a matrix of
/// T, to `range`. `nearest` rounds to T.
template <class T, class Nearest>
constexpr GlobalScale choose_global_scale(float largest, float range, Nearest nearest) {
  if (largest == 0) return {};
  const float value = nearest(nearest(1 / largest) * range);

  // At `too_small`, the largest value would come back as the first power of two that T lacks.
  const float too_small = range * (std::is_same_v<T, Half> ? 0x1p-16F : 0x1p-128F);
  if (value > too_small && value <= std::numeric_limits<float>::max()) return {value, false};

  // The bounds keep the largest value finite and the tensor scale normal.
  return {std::clamp(1 / largest * range, range * 0x1.00002p-128F, 0x1p126F), true};
}

}  // namespace tilewright::mx
