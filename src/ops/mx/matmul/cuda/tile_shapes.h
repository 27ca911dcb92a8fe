// The tile shapes that are compiled: what mx_matmul's plan and its kernels agree on.
//
// Both tiers compute the result transposed. Weights are the tensor cores' A operand, decoded in
// registers, and activations are the B operand, so one design serves tiles of 8 to 256 tokens. The
// kernels use these words:
//
//   term     one of the bfloat16 values that add up to an activation
//   token    one term of a row of activations
//   pack     to rewrite activations in the order in which a kernel multiplies them
//   round    the rows that go through every launch together, which bounds the scratch memory
//   band     tokens of one group that are multiplied together
//   tile     the part of the result that a block computes
//   panel    a packed or decoded piece of an operand
//   step     the depth that one turn of the innermost loop takes
//   run      32 elements of a row of weights, which one lane decodes
//   chunk    a run for each lane of a quad
//   stage    the chunks that are loaded together, and their place in shared memory
//   split-K  several blocks share a tile, and each sums a part of K
#pragma once

#include <array>

#include "cuda/constants.h"
#include "ops/mx/format/cuda/runs.h"

namespace tilewright::mx::on_cuda {

/// Elements of K that are decoded at once: a run for each lane of a quad.
inline constexpr int chunk_size = 4 * run_size;

/// How many bfloat16 terms add up to a value of `dtype` exactly. Each term is a token of its own.
constexpr int terms_in(DType dtype) {
  return dtype == DType::bfloat16 ? 1 : (dtype == DType::float16 ? 2 : 3);
}

/// Packed activations are stored as [panel][token][this many bytes].
inline constexpr int panel_bytes = 128;
inline constexpr int chunk_words = chunk_size / 2;

/// The words of one packed token.
constexpr int64_t words_in(int64_t k) { return ceil_div(k, chunk_size) * chunk_words; }

/// A block of eight warps, each with rows of its own, shares the activations.
struct PortableTile {
  static constexpr int warps = 8;

  int tokens;
  int fragments;  ///< How many fragments of 16 rows each warp takes.
  int resident;   ///< How many blocks share a multiprocessor.

  constexpr int rows() const { return warps * 16 * fragments; }

  /// The chunks in a stage. With one fragment or two, a lane then loads four runs ahead.
  constexpr int chunks() const { return 2 / fragments; }
  constexpr int stage_bytes() const { return chunks() * 2 * tokens * panel_bytes; }
};

/// With more tokens or more resident blocks, the compiler would spill registers whose weights are
/// still being loaded, and each spill would wait for its load.
inline constexpr auto portable_tiles =
    std::to_array<PortableTile>({{8, 1, 3}, {16, 1, 2}, {32, 1, 2}, {64, 2, 1}});

/// The weights that the Hopper tier's kernels are compiled for, and the activations that it can
/// fold into FP8.
inline constexpr MXFormat hopper_weights = MXFormat::e2m1;
inline constexpr MXFormat folded_activations = MXFormat::e4m3;

// The Hopper tier's stages and its folding assume that a run is 16 bytes of weights with one scale.
static_assert(Run<hopper_weights>::words == 4 && Run<hopper_weights>::blocks == 1 &&
              Run<folded_activations>::blocks == 1);

inline constexpr int warpgroup = 128;
inline constexpr int max_tile_tokens = 256;

/// The multiplying warpgroups, of 64 rows each, form a grid of `row_groups` by `k_groups`. One more
/// warpgroup loads.
struct HopperTile {
  /// Shared memory starts with a header: the stages' barriers, the reduction's barrier, and the FP8
  /// route's tables. The stages follow.
  static constexpr int reduction_barrier_at = 504, tables_at = 512, header_bytes = 1024;

  bool folded;  ///< Whether it takes the FP8 route.
  int tokens;
  int row_groups;
  int k_groups;
  int chunks;  ///< In a stage.

  constexpr int rows() const { return 64 * row_groups; }
  constexpr int multipliers() const { return warpgroup * row_groups * k_groups; }
  constexpr int threads() const { return multipliers() + warpgroup; }

  // A stage is activations, then weights in boxes, then their scales.
  constexpr int panels() const { return chunks * (folded ? 1 : 2); }
  constexpr int box_width() const { return chunks == 1 ? 64 : 128; }
  constexpr int weights_at() const { return panels() * tokens * panel_bytes; }
  constexpr int scales_at() const { return weights_at() + (rows() * chunks * chunk_size / 2); }

  /// A row's scales can start in the middle of a word, so they may need one word more.
  constexpr int scale_words() const { return chunks + 1; }

  constexpr int stage_bytes() const {
    return static_cast<int>(round_up(scales_at() + (rows() * scale_words() * 4), 1024));
  }

  constexpr int stages() const { return ((227 << 10) - header_bytes) / stage_bytes(); }
  constexpr int shared_bytes() const { return header_bytes + (stages() * stage_bytes()); }
};

inline constexpr auto hopper_tiles = std::to_array<HopperTile>({
    {false, 8, 1, 4, 4},
    {false, 16, 1, 4, 4},
    {false, 16, 4, 1, 2},
    {false, 32, 1, 4, 4},
    {false, 64, 2, 2, 2},
    {false, 128, 2, 1, 1},
    {false, 128, 3, 1, 1},
    {false, 256, 2, 1, 1},
    {true, 128, 2, 1, 2},
    {true, 128, 3, 1, 2},
    {true, 256, 2, 1, 1},
});

/// The exact tile that can take the place of `hopper_tiles[index]` in the same launch.
constexpr int exact_twin(int index) {
  const auto layout = [](int i) {
    const HopperTile& tile = hopper_tiles.at(static_cast<std::size_t>(i));
    return std::array{tile.tokens, tile.row_groups, tile.k_groups};
  };
  int twin = 0;
  while (layout(twin) != layout(index)) ++twin;  // The exact tiles come first in the list.
  return twin;
}

// The passes that pack activations.
inline constexpr int pack_threads = 128;
inline constexpr int pack_chunks = pack_threads / 16;  ///< Chunks for each block of the exact pass.
inline constexpr int fold_chunks = 16;  ///< Chunks for each warp of the folding pass.

}  // namespace tilewright::mx::on_cuda
