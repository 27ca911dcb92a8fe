// The exponential and the sigmoid of each lane of a vector.
#pragma once

#include "cpu/simd/simd.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// e^x to within two ulps. With x = whole * ln 2 + rest, the result is 2^whole times a Taylor
/// series in `rest`.
TILEWRIGHT_INLINE F32 exponential(F32 x) {
  // Beyond these bounds the result is 0 or Inf anyway. A NaN passes through the clamp.
  const F32 clamped = max(splat(-104), min(splat(104), x));
  // Adding this constant rounds a float to an integer, which lands in the low bits of the sum.
  constexpr float rounder = 0x1.8p23F;
  const F32 shifted = fma(clamped, splat(0x1.715476p0F), splat(rounder));
  const F32 whole = shifted - rounder;
  // ln 2 is split into two constants, so that the product with the larger one is exact.
  const F32 rest = fma(whole, splat(-0x1.7f7d1cp-20F), fma(whole, splat(-0x1.62e4p-1F), clamped));
  constexpr float terms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  F32 series = splat(1.0F / 5040);
  TILEWRIGHT_UNROLL
  for (const float term : terms) series = fma(series, rest, splat(term));

  // 2^whole is applied as two factors, because it may lie outside the range of normal floats.
  const U32 exponents = as<U32>(shifted) - (as<std::uint32_t>(rounder) - (2 * 127));
  const U32 half = exponents >> 1;
  return series * as<F32>(half << 23) * as<F32>((exponents - half) << 23);
}

TILEWRIGHT_INLINE F64 exponential(F64 x) {
  for (int i = 0; i < lanes / 2; ++i) x[i] = __builtin_exp(x[i]);
  return x;
}

TILEWRIGHT_INLINE F32 sigmoid(F32 x) { return 1 / (1 + exponential(-x)); }

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
