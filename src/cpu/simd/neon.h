// The operations that simd.h lists, for Advanced SIMD (NEON), which every 64-bit Arm CPU has.
#pragma once

#include <arm_neon.h>
#include <sys/auxv.h>

#define TILEWRIGHT_VECTOR_BYTES 16
#define TILEWRIGHT_HAS_LOOKUP
#define TILEWRIGHT_HAS_BYTES
#include "cpu/simd/byte_table.h"
#include "cpu/simd/unmasked.h"
#include "cpu/simd/vector.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int registers = 32;

TILEWRIGHT_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

TILEWRIGHT_INLINE I16 narrow(I32 low, I32 high) { return vuzp1q_s16(as<I16>(low), as<I16>(high)); }

TILEWRIGHT_INLINE U8 narrow(I16 low, I16 high) { return vuzp1q_u8(as<U8>(low), as<U8>(high)); }

TILEWRIGHT_INLINE U16 subtract_saturating(U16 a, U16 b) { return vqsubq_u16(a, b); }

TILEWRIGHT_INLINE I16 subtract_saturating(I16 a, I16 b) { return vqsubq_s16(a, b); }

TILEWRIGHT_INLINE U16 load_bytes_as_u16(const void* address) {
  return vmovl_u8(load_vector<uint8x8_t>(address));
}

TILEWRIGHT_INLINE U32 load_bytes_as_u32(const void* address) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_vector<std::uint32_t>(address)))));
}

TILEWRIGHT_INLINE Pack widen_halves(U16 bits) {
  const float16x8_t halves = vreinterpretq_f16_u16(bits);
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

TILEWRIGHT_INLINE U16 round_to_halves(Pack values) {
  return vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(values.low), values.high));
}

// A plain store suffices: Arm cores notice a run of whole-line writes, and stop fetching those
// lines by themselves.
TILEWRIGHT_INLINE void stream(void* address, U8 value) { store_vector(address, value); }

TILEWRIGHT_INLINE bool runs_dot_bytes() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

using ByteSums = I32;

TILEWRIGHT_INLINE I32 widen_sums(ByteSums sums) { return sums; }

TILEWRIGHT_INLINE ByteSums dot_bytes(U8 small, U8 any_sign, ByteSums sum) {
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sum, as<int8x16_t>(small), as<int8x16_t>(any_sign));
#else  // Assembly avoids a second build of every kernel for this one optional instruction.
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
      : "+w"(sum)
      : "w"(small), "w"(any_sign));
  return sum;
#endif
}

TILEWRIGHT_INLINE U8 shuffle_bytes(U8 tables, U8 index) { return vqtbl1q_u8(tables, index); }

TILEWRIGHT_INLINE I8 saturate_to_bytes(I16 a, I16 b) { return vqmovn_high_s16(vqmovn_s16(a), b); }

using NibbleTable = ByteTable;

template <std::size_t count>
TILEWRIGHT_INLINE std::array<F32, 8> look_up(const void* nibbles,
                                             const std::array<const NibbleTable*, count>& tables) {
  const auto bytes_at = [&](auto part, U8 index) -> U8 {
    const auto first = load_vector<U8>(tables[0]->*part);
    if constexpr (count == 1) return vqtbl1q_u8(first, index);
    return vqtbl2q_u8({{first, load_vector<U8>(tables[count - 1]->*part)}},
                      index | as<U8>(U64{0, 0x1010101010101010}));
  };
  const auto bytes = load_vector<U8>(nibbles);
  std::array<F32, 8> values;
  TILEWRIGHT_UNROLL
  for (std::size_t odd = 0; odd < 2; ++odd) {
    const U8 index = odd == 0 ? bytes & 15 : bytes >> 4;
    const U8 low = bytes_at(&NibbleTable::low, index);
    const U8 high = bytes_at(&NibbleTable::high, index);
    const U32 first = as<U32>(vzip1q_u8(low, high));
    const U32 second = as<U32>(vzip2q_u8(low, high));
    values[(4 * odd) + 0] = as<F32>(first << 16);
    values[(4 * odd) + 1] = as<F32>(first & 0xffff0000);
    values[(4 * odd) + 2] = as<F32>(second << 16);
    values[(4 * odd) + 3] = as<F32>(second & 0xffff0000);
  }
  return values;
}

constexpr int looked_up_nibble(int slot, int /*tables*/) {
  const int vector = slot / 4 % 4;
  const int byte = (vector / 2 * 8) + (slot % 4 * 2) + (vector % 2);
  return (2 * byte) + (slot / 16);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
