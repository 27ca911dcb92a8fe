// Rounds vectors of floats to FP8 or FP4. For `.simd.cc` files.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/mx/convert/scale_rules.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Numbers of a narrow format, both as their codes and as their values.
struct Rounded {
  I32 code;
  F32 value;
};

/// Rounds magnitudes to the nearest FP8 or FP4 number, with ties to even, and saturates.
template <FloatFormat format>
TILEWRIGHT_INLINE Rounded round_to_narrow(I32 magnitude) {
  constexpr int dropped = mx::float_mantissa_bits - format.mantissa_bits;
  constexpr int smallest_normal = (128 - format.bias()) << mx::float_mantissa_bits;
  constexpr int largest = std::bit_cast<int>(mx::largest_value(format));
  magnitude = min(magnitude, I32{} + largest);

  // We add a float whose unit in the last place (ulp) equals the narrow number's. The addition then
  // rounds to nearest even, and the low bits of the sum count ulps. The sum's exponent, shifted
  // down, supplies the rest of the code plus a constant offset, which the rounder's low bits
  // subtract in advance.
  constexpr int offset = (smallest_normal + (dropped << mx::float_mantissa_bits)) >> dropped;
  const I32 binade = max(magnitude & mx::float_infinity, I32{} + smallest_normal);
  const F32 rounder = as<F32>(binade + ((dropped << mx::float_mantissa_bits) + (-offset & 0xff)));
  const F32 sum = as<F32>(magnitude) + rounder;
  return {(as<I32>(sum) + (as<I32>(sum) >> dropped)) & 0xff, sum - rounder};
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
