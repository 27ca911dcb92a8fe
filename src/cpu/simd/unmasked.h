// Partial vectors for instruction sets that cannot mask a memory access by the byte.
#pragma once

#include "cpu/simd/vector.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

// Both copy in pieces of constant size: a call to memcpy would spill every vector register.

template <int64_t piece = vector_bytes / 2>
TILEWRIGHT_INLINE void copy_short(void* to, const void* from, int64_t bytes) {
  if (bytes >= piece) {
    __builtin_memcpy(to, from, piece);
    const int64_t rest = bytes & (piece - 1);  // the second piece overlaps the first
    __builtin_memcpy(static_cast<char*>(to) + rest, static_cast<const char*>(from) + rest, piece);
  } else if constexpr (piece > 1) {
    copy_short<piece / 2>(to, from, bytes);
  }
}

TILEWRIGHT_INLINE U8 load_first(const void* address, int64_t bytes) {
  U8 value{};
  copy_short(&value, address, bytes);
  return value;
}

TILEWRIGHT_INLINE void store_first(void* address, U8 value, int64_t bytes) {
  copy_short(address, &value, bytes);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
