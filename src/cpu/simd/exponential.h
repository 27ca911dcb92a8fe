#pragma once

#include "cpu/simd/simd.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Within two last places.
TILEWRIGHT_INLINE F32 exponential(F32 x) {
  const F32 clamped = max(splat(-104), min(splat(104), x));  // past that, 0 or Inf; NaN stays
  constexpr float rounder = 0x1.8p23F;
  const F32 shifted = fma(clamped, splat(0x1.715476p0F), splat(rounder));
  const F32 whole = shifted - rounder;
  const F32 rest =
      fma(whole, splat(-0x1.7f7d1cp-20F), fma(whole, splat(-0x1.62e4p-1F), clamped));  // ln 2
  constexpr float terms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  F32 series = splat(1.0F / 5040);
  TILEWRIGHT_UNROLL
  for (const float term : terms) series = fma(series, rest, splat(term));

  // Two factors, since 2^whole may be no normal float.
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
