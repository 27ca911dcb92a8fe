// The tiles that the Hopper tier's matrix kernel is compiled for.
#pragma once

#include <array>

#include "ops/mx/matmul/cuda/tile_shapes.h"

namespace tilewright::mx::on_cuda {

/// The weights that the Hopper tier's kernels are compiled for, and the activations that it can
/// fold into FP8.
inline constexpr MXFormat hopper_weights = MXFormat::e2m1;
inline constexpr MXFormat folded_activations = MXFormat::e4m3;

// The Hopper tier's stages and its folding assume that a run is 16 bytes of weights with one scale.
static_assert(Run<hopper_weights>::words == 4 && Run<hopper_weights>::blocks == 1 &&
              Run<folded_activations>::blocks == 1);

inline constexpr int warpgroup = 128;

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

inline constexpr int fold_chunks = 16;  ///< Chunks for each warp of the folding pass.

}  // namespace tilewright::mx::on_cuda
