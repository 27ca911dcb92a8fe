// How the quantisers of every back end choose a block's scale.
#pragma once

#include "ops/mx/format/mx_format.h"

namespace tilewright::mx {

inline constexpr int float_mantissa_bits = 23;
inline constexpr int float_one = 1 << float_mantissa_bits;

/// Added to the bits of a block's largest magnitude, it carries into the exponent exactly when the
/// scale rounds up.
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

}  // namespace tilewright::mx
