// Intel AMX, for `.amx.cc` files: everything in avx512_bf16.h, and eight tile registers.
//
// While a ConfiguredTiles lives, tiles 0 to 7 each have 16 rows of 64 bytes, and these work:
//
//   load_tile<tile>(from, stride_bytes)       the stride is 64 unless it is given
//   load_tile_once<tile>(from, stride_bytes)  for data that should not displace others from L1
//   store_tile<tile>(to, stride_bytes)
//   zero_tile<tile>()
//   multiply_tiles<sums, left, right>()       sums[m][n] += left[m][k] * right[k / 2][2 n + k % 2]
//
// The sums are 16 by 16 floats, and each operand is 16 by 32 bfloat16, so kernels must split wider
// values into bfloat16 terms. The multiplication rounds to nearest whatever MXCSR says. It reads
// subnormals as zero, and flushes subnormal sums to zero.
#pragma once

#include "cpu/simd/avx512_bf16.h"
#include "cpu/simd/tile_instructions.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int tile_rows = 16;

/// The operand of ldtilecfg and sttilecfg.
struct alignas(64) TileConfiguration {
  std::uint8_t palette = 0;  ///< Zero if the tiles are not in use.
  std::uint8_t start_row = 0;
  std::uint8_t reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};

/// Configures this thread's tiles while it lives, and then restores their earlier configuration:
/// PyTorch's oneDNN runs on the same threads, and may count on finding its own. Each change zeroes
/// the tiles and stalls the core, so keep one object for a run of work and not for each product.
class ConfiguredTiles {
 public:
  ConfiguredTiles();
  ConfiguredTiles(const ConfiguredTiles&) = delete;
  ConfiguredTiles& operator=(const ConfiguredTiles&) = delete;
  ~ConfiguredTiles();

 private:
  TileConfiguration saved_;
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
