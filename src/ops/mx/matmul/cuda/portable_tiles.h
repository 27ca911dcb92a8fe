// The tiles that the portable tier's matrix kernel is compiled for.
#pragma once

#include <array>

#include "ops/mx/matmul/cuda/tile_shapes.h"

namespace tilewright::mx::on_cuda {

/// A block of eight warps, each with rows of its own, shares the activations.
struct PortableTile {
  static constexpr int warps = 8;

  int tokens;
  int fragments;  ///< How many fragments of 16 rows each warp takes.

  // How many blocks on a multiprocessor the kernel leaves registers for, by the weights' bits.
  int bound_with_4_bits;
  int bound_with_8_bits;

  constexpr int bound(MXFormat format) const {
    return describe(format).bits() == 4 ? bound_with_4_bits : bound_with_8_bits;
  }

  constexpr int rows() const { return warps * 16 * fragments; }

  /// The chunks in a stage. With one fragment or two, a lane then loads four runs ahead.
  constexpr int chunks() const { return 2 / fragments; }
  constexpr int stage_bytes() const { return chunks() * 2 * tokens * panel_bytes; }
};

/// With more tokens or more resident blocks, the compiler would spill registers whose weights are
/// still being loaded, and each spill would wait for its load.
inline constexpr auto portable_tiles =
    std::to_array<PortableTile>({{8, 1, 3, 2}, {16, 1, 2, 2}, {32, 1, 2, 2}, {64, 2, 1, 1}});

inline const PortableTile& portable_tile(int tile) {
  return portable_tiles[static_cast<std::size_t>(tile)];
}

}  // namespace tilewright::mx::on_cuda
