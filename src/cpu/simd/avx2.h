// The operations that simd.h lists, for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define TILEWRIGHT_VECTOR_BYTES 32
#define TILEWRIGHT_HAS_LOOKUP
#define TILEWRIGHT_HAS_BYTES
#include "cpu/simd/byte_table.h"
#include "cpu/simd/unmasked.h"
#include "cpu/simd/vector.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int registers = 16;

TILEWRIGHT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

/// The pack instructions work within each 128-bit half, so their result's 64-bit quarters must be
/// put back in order.
TILEWRIGHT_INLINE __m256i in_order(__m256i packed) {
  return _mm256_permute4x64_epi64(packed, 0xd8);
}

TILEWRIGHT_INLINE I16 narrow(I32 low, I32 high) {
  return as<I16>(in_order(_mm256_packs_epi32(as<__m256i>(low), as<__m256i>(high))));
}

TILEWRIGHT_INLINE U8 narrow(I16 low, I16 high) {
  return as<U8>(in_order(_mm256_packus_epi16(as<__m256i>(low), as<__m256i>(high))));
}

TILEWRIGHT_INLINE U16 subtract_saturating(U16 a, U16 b) {
  return as<U16>(_mm256_subs_epu16(as<__m256i>(a), as<__m256i>(b)));
}

TILEWRIGHT_INLINE I16 subtract_saturating(I16 a, I16 b) {
  return as<I16>(_mm256_subs_epi16(as<__m256i>(a), as<__m256i>(b)));
}

TILEWRIGHT_INLINE U16 load_bytes_as_u16(const void* address) {
  return as<U16>(_mm256_cvtepu8_epi16(load_vector<__m128i>(address)));
}

TILEWRIGHT_INLINE U32 load_bytes_as_u32(const void* address) {
  return as<U32>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_vector<std::int64_t>(address))));
}

TILEWRIGHT_INLINE Pack widen_halves(U16 halves) {
  return {_mm256_cvtph_ps(as<__m128i>(lanes_of<0, 8>(halves))),
          _mm256_cvtph_ps(as<__m128i>(lanes_of<8, 8>(halves)))};
}

TILEWRIGHT_INLINE U16 round_to_halves(Pack values) {
  return as<U16>(_mm256_set_m128i(_mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT)));
}

TILEWRIGHT_INLINE void stream(void* address, U8 value) {
  if (reinterpret_cast<std::uintptr_t>(address) % 32 == 0) {
    _mm256_stream_si256(static_cast<__m256i*>(address), as<__m256i>(value));
  } else {
    _mm_stream_si128(static_cast<__m128i*>(address), as<__m128i>(lanes_of<0, 16>(value)));
    _mm_stream_si128(static_cast<__m128i*>(address) + 1, as<__m128i>(lanes_of<16, 16>(value)));
  }
}

TILEWRIGHT_INLINE bool runs_dot_bytes() { return true; }

using ByteSums = U16;

TILEWRIGHT_INLINE ByteSums dot_bytes(U8 small, U8 any_sign, ByteSums sums) {
  return sums + as<U16>(_mm256_maddubs_epi16(as<__m256i>(small), as<__m256i>(any_sign)));
}

TILEWRIGHT_INLINE I32 widen_sums(ByteSums sums) {
  return as<I32>(_mm256_madd_epi16(as<__m256i>(sums), as<__m256i>(I16{} + 1)));
}

TILEWRIGHT_INLINE U8 shuffle_bytes(U8 tables, U8 index) {
  return as<U8>(_mm256_shuffle_epi8(as<__m256i>(tables), as<__m256i>(index)));
}

TILEWRIGHT_INLINE I8 saturate_to_bytes(I16 a, I16 b) {
  return as<I8>(_mm256_packs_epi16(as<__m256i>(a), as<__m256i>(b)));
}

using NibbleTable = ByteTable;

/// Loads 16 bytes into both halves of a vector.
TILEWRIGHT_INLINE __m256i twice(const void* address) {
  return _mm256_broadcastsi128_si256(load_vector<__m128i>(address));
}

// Byte shuffles decode 32 values in eleven instructions. vpermps would look up floats directly, but
// its table holds only eight.
template <std::size_t count>
TILEWRIGHT_INLINE std::array<F32, 4> look_up(const void* nibbles,
                                             const std::array<const NibbleTable*, count>& tables) {
  const auto bytes_at = [&](auto part) {
    if constexpr (count == 1) return twice(tables[0]->*part);
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load_vector<__m128i>(tables[0]->*part)),
                                   load_vector<__m128i>(tables[count - 1]->*part), 1);
  };
  // Each half of the vector takes sixteen consecutive nibbles, so it can have a table of its own.
  const auto doubled = _mm256_permute_pd(as<__m256d>(twice(nibbles)), 0b1100);
  const U32 shifted = as<U32>(doubled) >> U32{0, 0, 4, 4, 0, 0, 4, 4};
  const auto index = as<__m256i>(shifted & 0x0f0f0f0f);
  const __m256i low = _mm256_shuffle_epi8(bytes_at(&NibbleTable::low), index);
  const __m256i high = _mm256_shuffle_epi8(bytes_at(&NibbleTable::high), index);
  const U32 first = as<U32>(_mm256_unpacklo_epi8(low, high));
  const U32 second = as<U32>(_mm256_unpackhi_epi8(low, high));
  return {as<F32>(first << 16), as<F32>(first & 0xffff0000), as<F32>(second << 16),
          as<F32>(second & 0xffff0000)};
}

constexpr int looked_up_nibble(int slot, int /*tables*/) {
  const int vector = slot / 8;
  const int byte = (slot % 8 * 2) + (vector % 2);
  return (2 * byte) + (vector / 2);
}

#define TILEWRIGHT_HAS_HALF_LOOKUP

/// The high bytes of sixteen float16 values whose low bytes are zero.
struct alignas(16) HalfTable {
  std::uint8_t high[16];
};

/// The result of look_up_halves. Keep it in memory: widening from memory needs no shuffle, and
/// leaves the multipliers free.
struct alignas(64) LookedUpHalves {
  __m128i parts[4];

  TILEWRIGHT_INLINE F32 widen(int vector) const {
    return _mm256_cvtph_ps(parts[(vector % 2 * 2) + (vector / 2)]);
  }
};

/// Like look_up, but gives float16 values and takes five instructions.
TILEWRIGHT_INLINE void look_up_halves(const void* nibbles, const HalfTable& table,
                                      LookedUpHalves& out) {
  const U32 shifted = as<U32>(twice(nibbles)) >> U32{0, 0, 0, 0, 4, 4, 4, 4};
  const U16 high =
      as<U16>(_mm256_shuffle_epi8(twice(table.high), as<__m256i>(shifted & 0x0f0f0f0f)));
  store_vector(&out.parts[0], high << 8);
  store_vector(&out.parts[2], high & 0xff00);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
