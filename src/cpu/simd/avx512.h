// The operations that simd.h lists, for AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define TILEWRIGHT_VECTOR_BYTES 64
#define TILEWRIGHT_HAS_LOOKUP
#define TILEWRIGHT_HAS_BYTES
#include "cpu/simd/vector.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int registers = 32;

TILEWRIGHT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

/// The pack instructions work within each 128-bit quarter, so their result's 64-bit eighths must be
/// put back in order.
TILEWRIGHT_INLINE __m512i in_order(__m512i packed) {
  return __builtin_shufflevector(packed, packed, 0, 2, 4, 6, 1, 3, 5, 7);
}

TILEWRIGHT_INLINE I16 narrow(I32 low, I32 high) {
  return as<I16>(in_order(_mm512_packs_epi32(as<__m512i>(low), as<__m512i>(high))));
}

TILEWRIGHT_INLINE U8 narrow(I16 low, I16 high) {
  return as<U8>(in_order(_mm512_packus_epi16(as<__m512i>(low), as<__m512i>(high))));
}

TILEWRIGHT_INLINE U16 subtract_saturating(U16 a, U16 b) {
  return as<U16>(_mm512_subs_epu16(as<__m512i>(a), as<__m512i>(b)));
}

TILEWRIGHT_INLINE I16 subtract_saturating(I16 a, I16 b) {
  return as<I16>(_mm512_subs_epi16(as<__m512i>(a), as<__m512i>(b)));
}

TILEWRIGHT_INLINE U16 load_bytes_as_u16(const void* address) {
  return as<U16>(_mm512_cvtepu8_epi16(load_vector<__m256i>(address)));
}

TILEWRIGHT_INLINE U32 load_bytes_as_u32(const void* address) {
  return as<U32>(_mm512_cvtepu8_epi32(load_vector<__m128i>(address)));
}

TILEWRIGHT_INLINE Pack widen_halves(U16 halves) {
  return {_mm512_cvtph_ps(as<__m256i>(lanes_of<0, 16>(halves))),
          _mm512_cvtph_ps(as<__m256i>(lanes_of<16, 16>(halves)))};
}

TILEWRIGHT_INLINE U16 round_to_halves(Pack values) {
  return as<U16>(lanes_of<0, 8>(_mm512_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT),
                                _mm512_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT)));
}

TILEWRIGHT_INLINE U8 load_first(const void* address, int64_t bytes) {
  return as<U8>(_mm512_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, address));
}

TILEWRIGHT_INLINE void store_first(void* address, U8 value, int64_t bytes) {
  _mm512_mask_storeu_epi8(address, (std::uint64_t{1} << bytes) - 1, as<__m512i>(value));
}

TILEWRIGHT_INLINE void stream(void* address, U8 value) {
  if (reinterpret_cast<std::uintptr_t>(address) % 64 == 0) {
    _mm512_stream_si512(static_cast<__m512i*>(address), as<__m512i>(value));
  } else {
    auto* quarters = static_cast<__m128i*>(address);
    _mm_stream_si128(quarters, as<__m128i>(lanes_of<0, 16>(value)));
    _mm_stream_si128(quarters + 1, as<__m128i>(lanes_of<16, 16>(value)));
    _mm_stream_si128(quarters + 2, as<__m128i>(lanes_of<32, 16>(value)));
    _mm_stream_si128(quarters + 3, as<__m128i>(lanes_of<48, 16>(value)));
  }
}

TILEWRIGHT_INLINE bool runs_dot_bytes() { return true; }

#ifdef TILEWRIGHT_HAS_VNNI

using ByteSums = I32;

TILEWRIGHT_INLINE ByteSums dot_bytes(U8 small, U8 any_sign, ByteSums sums) {
  return as<I32>(_mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(small), as<__m512i>(any_sign)));
}

TILEWRIGHT_INLINE I32 widen_sums(ByteSums sums) { return sums; }

#else

using ByteSums = U16;

TILEWRIGHT_INLINE ByteSums dot_bytes(U8 small, U8 any_sign, ByteSums sums) {
  return sums + as<U16>(_mm512_maddubs_epi16(as<__m512i>(small), as<__m512i>(any_sign)));
}

TILEWRIGHT_INLINE I32 widen_sums(ByteSums sums) {
  return as<I32>(_mm512_madd_epi16(as<__m512i>(sums), as<__m512i>(I16{} + 1)));
}

#endif

TILEWRIGHT_INLINE U8 shuffle_bytes(U8 tables, U8 index) {
  return as<U8>(_mm512_shuffle_epi8(as<__m512i>(tables), as<__m512i>(index)));
}

TILEWRIGHT_INLINE I8 saturate_to_bytes(I16 a, I16 b) {
  return as<I8>(_mm512_packs_epi16(as<__m512i>(a), as<__m512i>(b)));
}

struct alignas(64) NibbleTable {
  std::uint32_t floats[16];

  constexpr void set(int nibble, std::uint16_t bfloat16) {
    floats[nibble] = std::uint32_t{bfloat16} << 16;
  }
};

// vpermps reads only the low four bits of each index, so nothing needs masking.
template <std::size_t count>
TILEWRIGHT_INLINE std::array<F32, 2> look_up(const void* nibbles,
                                             const std::array<const NibbleTable*, count>& tables) {
  const auto values = [&](U32 index, std::size_t table) {
    return _mm512_permutexvar_ps(as<__m512i>(index), load_vector<F32>(tables[table]->floats));
  };
  if constexpr (count == 1) {
    const U32 bytes = load_bytes_as_u32(nibbles);
    return {values(bytes, 0), values(bytes >> 4, 0)};
  } else {
    const auto sixteen = [&](std::size_t half) {
      const U64 repeated =
          U64{} + load_vector<std::uint64_t>(static_cast<const char*>(nibbles) + (8 * half));
      return values(
          as<U32>(repeated) >> U32{0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28}, half);
    };
    return {sixteen(0), sixteen(1)};
  }
}

constexpr int looked_up_nibble(int slot, int tables) {
  if (tables == 1) return (slot % 16 * 2) + (slot / 16);
  return (slot / 16 * 16) + (slot % 2 * 8) + (slot % 16 / 2);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
