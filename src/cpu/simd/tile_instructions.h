// AMX's instructions, which amx.h describes. They are alone in this file so that the tests can
// emulate them, and in assembly because GCC 12's intrinsics do not say that they touch memory.
#pragma once

#include "cpu/simd/vector.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

TILEWRIGHT_INLINE void load_tile_configuration(const void* from) {
  asm volatile("ldtilecfg (%0)" : : "r"(from) : "memory");
}

TILEWRIGHT_INLINE void store_tile_configuration(void* to) {
  asm volatile("sttilecfg (%0)" : : "r"(to) : "memory");
}

TILEWRIGHT_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int tile>
TILEWRIGHT_INLINE void load_tile(const void* from, int64_t stride_bytes = 64) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(stride_bytes), "i"(tile)
               : "memory");
}

template <int tile>
TILEWRIGHT_INLINE void load_tile_once(const void* from, int64_t stride_bytes = 64) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(stride_bytes), "i"(tile)
               : "memory");
}

template <int tile>
TILEWRIGHT_INLINE void store_tile(void* to, int64_t stride_bytes = 64) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(stride_bytes), "i"(tile)
               : "memory");
}

template <int tile>
TILEWRIGHT_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(tile));
}

template <int sums, int left, int right>
TILEWRIGHT_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(left), "i"(right));
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
