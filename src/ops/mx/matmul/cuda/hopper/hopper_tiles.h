// The tiles that the Hopper tier's matrix kernel is compiled for.
#pragma once

#include <array>

#include "ops/mx/matmul/cuda/tile_shapes.h"

namespace tilewright::mx::on_cuda {

/// The operands that the FP8 route can fold.
inline constexpr MXFormat folded_weights = MXFormat::e2m1;
inline constexpr MXFormat folded_activations = MXFormat::e4m3;

// Folding assumes that a run has one scale.
static_assert(Run<folded_weights>::blocks == 1 && Run<folded_activations>::blocks == 1);

inline constexpr int warpgroup = 128;

/// The multiplying warpgroups, of 64 rows each, form a grid of `row_groups` by `k_groups`. One more
/// warpgroup loads.
struct HopperTile {
  /// Shared memory starts with a header: the stages' barriers, the reduction's barrier, and the FP8
  /// route's tables. The stages follow.
  static constexpr int reduction_barrier_at = 504, tables_at = 512, header_bytes = 1024;

  MXFormat format;  ///< Of the weights, whose elements must have four bits.
  int tokens;
  int row_groups;
  int k_groups;
  int chunks;           ///< In a stage.
  bool folded = false;  ///< Whether it takes the FP8 route.

  constexpr int rows() const { return 64 * row_groups; }
  constexpr int multipliers() const { return warpgroup * row_groups * k_groups; }
  constexpr int threads() const { return multipliers() + warpgroup; }

  /// A large tile multiplies only the quarters of its tokens that a band reaches into. This is the
  /// step between the widths that it can take.
  constexpr int width_step() const {
    return tokens >= 64 && k_groups == 1 && !folded ? tokens / 4 : tokens;
  }

  // A stage is activations, then weights in boxes, then their scales.
  constexpr int panels() const { return chunks * (folded ? 1 : 2); }
  constexpr int box_width() const { return chunks == 1 ? 64 : 128; }
  constexpr int weights_at() const { return panels() * tokens * panel_bytes; }
  constexpr int scales_at() const { return weights_at() + (rows() * chunks * chunk_size / 2); }

  /// A chunk has a word of scales for each block in a run. A row's scales can start in the middle
  /// of a word, so they may need one word more.
  constexpr int scale_words() const {
    return (chunks * run_size / static_cast<int>(describe(format).block)) + 1;
  }

  constexpr int stage_bytes() const {
    return static_cast<int>(round_up(scales_at() + (rows() * scale_words() * 4), 1024));
  }

  constexpr int stages() const { return ((227 << 10) - header_bytes) / stage_bytes(); }
  constexpr int shared_bytes() const { return header_bytes + (stages() * stage_bytes()); }
};

/// A folded tile holds each sum twice, as the tensor cores' and as float32, so registers limit it
/// to 192 tokens. The exact tiles of a layout come before its folded ones, and in order of size.
inline constexpr auto hopper_tiles = std::to_array<HopperTile>({
    {MXFormat::e2m1, 8, 1, 4, 4},
    {MXFormat::e2m1, 16, 1, 4, 4},
    {MXFormat::e2m1, 16, 4, 1, 2},
    {MXFormat::e2m1, 32, 1, 4, 4},
    {MXFormat::e2m1, 64, 2, 2, 2},
    {MXFormat::e2m1, 128, 2, 1, 1},
    {MXFormat::e2m1, 128, 3, 1, 1},
    {MXFormat::e2m1, 256, 2, 1, 1},
    {MXFormat::e2m1, 64, 4, 1, 2},
    {folded_weights, 128, 2, 1, 2, true},
    {folded_weights, 192, 2, 1, 2, true},
    {MXFormat::nvfp4, 16, 1, 4, 4},
    {MXFormat::nvfp4, 64, 2, 2, 2},
    {MXFormat::nvfp4, 64, 4, 1, 2},
    {MXFormat::nvfp4, 128, 2, 1, 1},
    {MXFormat::nvfp4, 256, 2, 1, 1},
});

constexpr const HopperTile& hopper_tile(int index) {
  return hopper_tiles.at(static_cast<std::size_t>(index));
}

/// The exact tile that can take the place of tile `index` in the same launch. It has the same
/// threads, and needs no more blocks. An exact tile is its own twin.
constexpr int exact_twin(int index) {
  const HopperTile& tile = hopper_tile(index);
  const auto can_replace = [&](const HopperTile& other) {
    return other.format == tile.format && other.row_groups == tile.row_groups &&
           other.k_groups == tile.k_groups && other.tokens >= tile.tokens;
  };
  int twin = 0;
  while (!can_replace(hopper_tile(twin))) ++twin;
  return twin;
}

/// The rows that the tiles of a gated product must cover: those of gate and of up, each padded to
/// whole chunks of the next product.
constexpr int64_t gated_rows(int64_t n) { return 2 * round_up(n, chunk_size); }

inline constexpr int fold_chunks = 16;  ///< Chunks for each warp of the folding pass.

}  // namespace tilewright::mx::on_cuda
