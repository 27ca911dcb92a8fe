// The numbers behind the MX formats, for the kernels of every back end.
#pragma once

#include "core/arithmetic.h"
#include "core/formats.h"
#include "tilewright/mx.h"

namespace tilewright::mx {

inline constexpr int64_t block_size = 32;
inline constexpr int scale_bias = 127;
inline constexpr int nan_scale = 255;

constexpr FloatFormat element_format(MXFormat format) {
  switch (format) {
    case MXFormat::e4m3: return formats::e4m3;
    case MXFormat::e5m2: return formats::e5m2;
    default: return formats::e2m1;
  }
}

/// Bytes that hold `k` elements.
constexpr int64_t data_bytes(MXFormat format, int64_t k) {
  return format == MXFormat::e2m1 ? ceil_div(k, 2) : k;
}

constexpr int64_t block_count(int64_t k) { return ceil_div(k, block_size); }

/// Calls `body.template operator()<format>()`.
template <class Body>
decltype(auto) with_format(MXFormat format, Body body) {
  switch (format) {
    case MXFormat::e4m3: return body.template operator()<MXFormat::e4m3>();
    case MXFormat::e5m2: return body.template operator()<MXFormat::e5m2>();
    default: return body.template operator()<MXFormat::e2m1>();
  }
}

inline constexpr int float_mantissa_bits = 23;
inline constexpr int float_one = 1 << float_mantissa_bits;

/// Added to the bits of a block's largest magnitude, it carries into the exponent exactly when the
/// scale rounds up.
constexpr int scale_carry(FloatFormat element, ScaleRounding rounding) {
  const int last_place = float_one >> element.mantissa_bits;
  const int largest_mantissa = static_cast<int>(element.max_code()) * last_place % float_one;
  switch (rounding) {
    case ScaleRounding::ceil: return float_one - 1;
    case ScaleRounding::rceil: return float_one - 1 - largest_mantissa;
    case ScaleRounding::even: return last_place / 2;
    default: return 0;
  }
}

}  // namespace tilewright::mx
