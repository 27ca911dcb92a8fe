// Adds the bfloat16 dot product to avx512.h, along with VNNI, which every such CPU has. The set's
// conversion to bfloat16 goes unused: it flushes subnormals to zero, and is no faster than integer
// rounding once it is guarded against them.
#pragma once

#define TILEWRIGHT_HAS_BF16_DOT
#define TILEWRIGHT_HAS_VNNI
#include "cpu/simd/avx512.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

TILEWRIGHT_INLINE F32 dot_pairs(U32 a, U32 b, F32 sum) {
  return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
}

/// The same, with a single pair that is broadcast to every lane.
TILEWRIGHT_INLINE F32 dot_pairs(const std::uint32_t& pair, U32 b, F32 sum) {
#ifdef __AVX512BF16__  // GCC 12 would broadcast separately, on a unit that products need.
  asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(b), "m"(pair));
  return sum;
#else
  return dot_pairs(U32{} + pair, b, sum);
#endif
}

TILEWRIGHT_INLINE I16 load_signed_bytes(const void* address) {
  return as<I16>(_mm512_cvtepi8_epi16(load_vector<__m256i>(address)));
}

/// Only the low five bits of each index count.
TILEWRIGHT_INLINE U16 permute(U16 table, U16 index) {
  return as<U16>(_mm512_permutexvar_epi16(as<__m512i>(index), as<__m512i>(table)));
}

/// Sixteen bfloat16 values, stored twice to fill a vector. A broadcasting load would compete with
/// the lookup for the shuffle unit.
struct alignas(64) PairTable {
  std::uint16_t values[32];

  constexpr void set(int nibble, std::uint16_t bfloat16) {
    values[nibble] = values[nibble + 16] = bfloat16;
  }
};

// Each quarter of the vector shifts a different nibble of the same eight words into place. vpermw
// reads five index bits, and the fifth chooses a half of the table.
template <std::size_t count>
TILEWRIGHT_INLINE U32 look_up_pairs(const void* nibbles,
                                    const std::array<const PairTable*, count>& tables) {
  const U32 words = as<U32>(_mm512_broadcast_i32x4(load_vector<__m128i>(nibbles)));
  U32 index = words >> U32{0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
  U64 table;
  if constexpr (count == 1) {
    table = load_vector<U64>(tables[0]->values);
  } else {
    constexpr std::uint64_t second = 0x0010001000100010;
    index = (index & 0x000f000f) | as<U32>(U64{0, second, 0, second, 0, second, 0, second});
    using HalfVector = Vector<std::uint64_t, 4>;
    table = lanes_of<0, 8>(load_vector<HalfVector>(tables[0]->values),
                           load_vector<HalfVector>(tables[1]->values));
  }
  return as<U32>(permute(as<U16>(table), as<U16>(index)));
}

constexpr int looked_up_pair_nibble(int slot) { return (slot % 8 * 4) + (slot / 8); }

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
