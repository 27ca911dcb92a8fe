// Converts one MX element or scale at a time, to and from float32.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/mx/convert/scale_rules.h"

namespace tilewright::mx::on_cuda {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

/// An element's format as scalar constants, since device code cannot use constants of class type
/// directly.
template <MXFormat format>
struct Element {
  static constexpr int bits = describe(format).element.bits();
  static constexpr int mantissa_bits = describe(format).element.mantissa_bits;
  static constexpr int bias = describe(format).element.bias();
  static constexpr int max_exponent = describe(format).element.max_exponent();
  static constexpr uint32_t sign_bit = describe(format).element.sign_bit();
  static constexpr uint32_t max_code = describe(format).element.max_code();
  static constexpr int dropped = float_mantissa_bits - mantissa_bits;
};

/// Returns 2^exponent, which must be a normal number.
__device__ inline float power_of_two(int exponent) {
  return __int_as_float((exponent + 127) << float_mantissa_bits);
}

__device__ inline float scale_value(uint32_t scale) {
  // Byte 0 is the subnormal 2^-127.
  const float power = __uint_as_float(max(scale << 23, 0x00400000U));
  return fmaf(power, 0.0F, power);  // This turns the Inf of `nan_scale` into NaN.
}

/// Moves the code's fields to the bottom of float32's exponent range, so that subnormals need no
/// special case, and then scales the value back up.
template <MXFormat format>
__device__ float element_value(uint32_t code) {
  using E = Element<format>;
  const uint32_t magnitude = code & (E::sign_bit - 1);
  const uint32_t special = magnitude > E::max_code ? 0x7f800000U : 0;
  const uint32_t sign = (code & E::sign_bit) << (32 - E::bits);
  return __uint_as_float(sign | special | (magnitude << E::dropped)) * power_of_two(127 - E::bias);
}

/// The value of a format's scale byte.
template <MXFormat format>
__device__ float block_scale_value(uint32_t scale) {
  if constexpr (describe(format).scale == ScaleType::e8m0) {
    return scale_value(scale);
  } else {
    static_assert(describe(format).scale == ScaleType::e4m3);
    return element_value<MXFormat::e4m3>(scale);
  }
}

/// The code of a finite value's magnitude, rounded to nearest even and saturated.
template <MXFormat format>
__device__ uint32_t magnitude_code(float value) {
  using E = Element<format>;
  const float magnitude = fabsf(value);
  if constexpr (E::bits == 4) {
    // The e2m1 code of m is min(2m, m + 2, m / 2 + 4, 7). Adding 2^23 rounds each candidate to an
    // integer.
    constexpr float integers = 0x1p23F;
    const float low = fminf(fmaf(magnitude, 2.0F, integers), magnitude + (integers + 2));
    const float high = fminf(fmaf(magnitude, 0.5F, integers + 4), integers + 7);
    return __float_as_uint(fminf(low, high)) - __float_as_uint(integers);
  } else {
    // We add a float whose unit in the last place (ulp) equals the element's. The addition rounds,
    // and the low bits of the sum count ulps.
    constexpr uint32_t smallest_normal = (128 - E::bias) << float_mantissa_bits;
    constexpr uint32_t largest = smallest_normal - float_one + (E::max_code << E::dropped);
    const uint32_t bits = min(__float_as_uint(magnitude), largest);
    const uint32_t binade = max(bits & 0x7f800000U, smallest_normal);
    const uint32_t rounder = binade + (E::dropped << float_mantissa_bits);
    const uint32_t places =
        __float_as_uint(__uint_as_float(bits) + __uint_as_float(rounder)) - rounder;
    return ((binade - smallest_normal) >> E::dropped) + places;
  }
}

}  // namespace tilewright::mx::on_cuda
