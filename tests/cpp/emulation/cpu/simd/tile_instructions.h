// Stands in for src/cpu/simd/tile_instructions.h, and hands each instruction to the emulated unit.
#pragma once

#include "cpu/simd/vector.h"
#include "tile_unit.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline void load_tile_configuration(const void* from) { emulation::ldtilecfg(from); }
inline void store_tile_configuration(void* to) { emulation::sttilecfg(to); }
inline void release_tiles() { emulation::tilerelease(); }

template <int tile>
void load_tile(const void* from, int64_t stride_bytes = 64) {
  emulation::tileloadd(tile, from, stride_bytes);
}

template <int tile>
void load_tile_once(const void* from, int64_t stride_bytes = 64) {
  emulation::tileloadd(tile, from, stride_bytes);
}

template <int tile>
void store_tile(void* to, int64_t stride_bytes = 64) {
  emulation::tilestored(tile, to, stride_bytes);
}

template <int tile>
void zero_tile() {
  emulation::tilezero(tile);
}

template <int sums, int left, int right>
void multiply_tiles() {
  emulation::tdpbf16ps(sums, left, right);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
