// The operations that simd.h lists, for SSE2, which every x86-64 CPU has. SSE2 has no fused
// multiply-add, float16 conversion or table lookup.
#pragma once

#include <emmintrin.h>

#define TILEWRIGHT_VECTOR_BYTES 16
#include "cpu/simd/unmasked.h"
#include "cpu/simd/vector.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int registers = 16;

TILEWRIGHT_INLINE F32 fma(F32 a, F32 b, F32 c) { return (a * b) + c; }

TILEWRIGHT_INLINE I16 narrow(I32 low, I32 high) {
  return as<I16>(_mm_packs_epi32(as<__m128i>(low), as<__m128i>(high)));
}

TILEWRIGHT_INLINE U8 narrow(I16 low, I16 high) {
  return as<U8>(_mm_packus_epi16(as<__m128i>(low), as<__m128i>(high)));
}

TILEWRIGHT_INLINE U16 subtract_saturating(U16 a, U16 b) {
  return as<U16>(_mm_subs_epu16(as<__m128i>(a), as<__m128i>(b)));
}

TILEWRIGHT_INLINE I16 subtract_saturating(I16 a, I16 b) {
  return as<I16>(_mm_subs_epi16(as<__m128i>(a), as<__m128i>(b)));
}

TILEWRIGHT_INLINE U16 load_bytes_as_u16(const void* address) {
  const __m128i bytes = _mm_cvtsi64_si128(load_vector<std::int64_t>(address));
  return as<U16>(_mm_unpacklo_epi8(bytes, _mm_setzero_si128()));
}

TILEWRIGHT_INLINE U32 load_bytes_as_u32(const void* address) {
  const __m128i bytes = _mm_cvtsi32_si128(load_vector<std::int32_t>(address));
  const __m128i zero = _mm_setzero_si128();
  return as<U32>(_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, zero), zero));
}

inline constexpr int half_to_float_bias = (127 - 15) << 23;
inline constexpr int smallest_normal_half = (127 - 14) << 23;

/// Widens the float16 that each lane holds in its top 16 bits.
TILEWRIGHT_INLINE F32 from_half_bits(I32 bits) {
  const I32 magnitude = (bits & 0x7fff0000) >> 3;
  const I32 normal =
      magnitude + half_to_float_bias + ((magnitude >= 31 << 23) & half_to_float_bias);
  // A subnormal gets an implicit leading one, which is then subtracted. This avoids float32
  // subnormals, which would slow the arithmetic.
  const I32 subnormal = as<I32>(as<F32>(magnitude + smallest_normal_half) - 0x1p-14F);
  return as<F32>((magnitude < 1 << 23 ? subnormal : normal) | (bits & INT32_MIN));
}

/// Rounds each lane to float16. The bits are sign-extended, so that `narrow` does not saturate
/// them.
TILEWRIGHT_INLINE I32 to_half_bits(F32 value) {
  const I32 magnitude = as<I32>(value) & INT32_MAX;
  const I32 capped = as<I32>(min(as<F32>(magnitude), splat(65536)));  // 65536 encodes as Inf.
  const I32 normal = (capped - half_to_float_bias + 0xfff + ((capped >> 13) & 1)) >> 13;
  // One ulp of 0.5 equals the step between subnormal float16 values, so adding 0.5 does the
  // rounding.
  const I32 subnormal = as<I32>(as<F32>(capped) + 0.5F) - as<I32>(splat(0.5F));
  const I32 quiet_nan = (magnitude > 0x7f800000) & 0x0200;
  const I32 sign = (as<I32>(value) >> 16) & -0x8000;
  return (capped < smallest_normal_half ? subnormal : normal) | quiet_nan | sign;
}

TILEWRIGHT_INLINE Pack widen_halves(U16 halves) {
  const __m128i zero = _mm_setzero_si128();
  return {from_half_bits(as<I32>(_mm_unpacklo_epi16(zero, as<__m128i>(halves)))),
          from_half_bits(as<I32>(_mm_unpackhi_epi16(zero, as<__m128i>(halves))))};
}

TILEWRIGHT_INLINE U16 round_to_halves(Pack values) {
  return as<U16>(narrow(to_half_bits(values.low), to_half_bits(values.high)));
}

TILEWRIGHT_INLINE void stream(void* address, U8 value) {
  _mm_stream_si128(static_cast<__m128i*>(address), as<__m128i>(value));
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
