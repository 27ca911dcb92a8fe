// The table with which AVX2 and NEON decode 4-bit values.
#pragma once

#include "cpu/simd/vector.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Sixteen bfloat16 values, split into low and high bytes for instruction sets that look up bytes.
struct alignas(32) ByteTable {
  std::uint8_t low[16];
  std::uint8_t high[16];

  constexpr void set(int nibble, std::uint16_t bfloat16) {
    low[nibble] = static_cast<std::uint8_t>(bfloat16);
    high[nibble] = static_cast<std::uint8_t>(bfloat16 >> 8);
  }
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
