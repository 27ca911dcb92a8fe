// The tiles of the backward product, out = grad * weights, which both tiers compute with mma.sync.
//
// The words are those of tile_shapes.h, with N in the place of K: the sum runs across the weights'
// rows, and a *part* is one block's share of N. A token is a row of the gradient, whatever its
// terms. A *slot* is a token's place in scratch memory, where every band has room for a whole tile.
#pragma once

#include "ops/mx/matmul/cuda/tile_shapes.h"

namespace tilewright::mx::on_cuda {

/// Each of eight warps takes one run of the weights' columns, for all the tile's tokens.
struct BackwardTile {
  static constexpr int warps = 8;
  static constexpr int threads = warps * cuda::warp_size;
  static constexpr int columns = warps * run_size;
  static constexpr int depth = panel_bytes / 2;  ///< The rows of weights in a stage.
  static constexpr int stages = 3;

  int tokens;
  int bound;  ///< The kernel leaves registers for this many blocks on a multiprocessor.

  // A stage is a panel of the gradient, then the weights as they are stored, then their scales.
  static constexpr int row_bytes(MXFormat format) { return columns * describe(format).bits() / 8; }
  static constexpr int row_scales(MXFormat format) {
    return columns / static_cast<int>(describe(format).block);
  }

  /// A row's scales can start in the middle of a word, so they may need one word more.
  static constexpr int scale_words(MXFormat format) { return (row_scales(format) / 4) + 1; }

  constexpr int weights_at() const { return tokens * panel_bytes; }
  constexpr int scales_at(MXFormat format) const {
    return weights_at() + (depth * row_bytes(format));
  }
  constexpr int stage_bytes(MXFormat format) const {
    return scales_at(format) + (depth * scale_words(format) * 4);
  }
  constexpr int shared_bytes(MXFormat format) const { return stages * stage_bytes(format); }
};

/// The narrow tile is for reading weights quickly, and the wide one for keeping tensor cores busy.
/// Each skips the second half of its tokens if a band leaves that empty.
inline constexpr BackwardTile narrow_backward_tile{32, 2};
inline constexpr BackwardTile wide_backward_tile{128, 1};

/// Returns the smaller tile if it holds `tokens`.
constexpr BackwardTile backward_tile_for(int64_t tokens) {
  return tokens <= narrow_backward_tile.tokens ? narrow_backward_tile : wide_backward_tile;
}

/// The matrix kernel copies the gradient, and stores results, this many elements at a time. Rows in
/// scratch memory are padded to match.
inline constexpr int grad_unit = cuda::vector_bytes / 2;
inline constexpr int result_unit = 4;

/// In the passes around the matrix kernel, a thread takes one such unit.
inline constexpr int backward_pass_threads = 128;

}  // namespace tilewright::mx::on_cuda
