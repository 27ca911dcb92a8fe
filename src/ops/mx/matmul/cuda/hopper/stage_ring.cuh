// The ring of stages in shared memory and the order of work: what loaders and multipliers agree on.
#pragma once

#include "cuda/hopper.cuh"
#include "ops/mx/format/cuda/codes.cuh"
#include "ops/mx/matmul/cuda/hopper/hopper_tiles.h"
#include "ops/mx/matmul/cuda/result_tiles.cuh"

namespace tilewright::mx::on_cuda::hopper {

using namespace cuda;

/// A `HopperTile` as constants.
template <int index>
struct Tile {
  using Exact = Tile<exact_twin(index)>;
  using Args = std::conditional_t<hopper_tiles[index].folded, FoldedArgs, HopperArgs>;

  static constexpr HopperTile shape = hopper_tiles[index];
  static constexpr bool folded = shape.folded;
  static constexpr int tokens = shape.tokens;
  static constexpr int row_groups = shape.row_groups;
  static constexpr int k_groups = shape.k_groups;
  static constexpr int chunks = shape.chunks;
  static constexpr int rows = shape.rows();
  static constexpr int multipliers = shape.multipliers();
  static constexpr int threads = shape.threads();
  static constexpr int panels = shape.panels();
  static constexpr int panel_pitch = tokens * panel_bytes;
  static constexpr int box_width = shape.box_width();
  static constexpr int boxes = chunks * chunk_size / 2 / box_width;
  static constexpr int weights_at = shape.weights_at();
  static constexpr int scales_at = shape.scales_at();
  static constexpr int scale_words = shape.scale_words();
  static constexpr int stage_bytes = shape.stage_bytes();
  static constexpr int stages = shape.stages();

  static_assert(rows <= 256 && tokens <= max_tile_tokens, "the copy engine's largest box");
  static_assert(chunks % k_groups == 0 && (chunks == 1 || chunks % 2 == 0));
  static_assert(stages >= 2 && 16 * stages <= HopperTile::reduction_barrier_at);
};

/// A loader's or a multiplier's position in the ring. Each stage has a `full` and an `empty`
/// barrier.
template <class T>
struct Ring {
  uint32_t base;
  uint32_t slot = 0;
  uint32_t parity = 0;

  __device__ uint32_t full() const { return base + (16 * slot); }
  __device__ uint32_t empty() const { return full() + 8; }

  __device__ uint32_t stage() const {
    return base + HopperTile::header_bytes + (slot * T::stage_bytes);
  }

  __device__ void wait_until_full() const { mbarrier_wait(full(), parity); }
  __device__ void wait_until_empty() const { mbarrier_wait(empty(), parity ^ 1); }

  __device__ void advance() {
    if (++slot < T::stages) return;
    slot = 0;
    parity ^= 1;
  }
};

/// One block's share of one tile.
struct Work {
  int row;
  int token;
  int first_stage;
  int end_stage;
  int rank;  ///< The block's rank in its cluster.
};

template <class T>
__device__ Work work_on(const HopperArgs& args, uint32_t tile) {
  const uint32_t split_k = args.split_k;
  const uint32_t rank = blockIdx.x % split_k;
  const TilePosition at = tile_position(tile, args.row_tiles, args.token_tiles);
  return {static_cast<int>(at.row_tile) * T::rows, static_cast<int>(at.token_tile) * T::tokens,
          static_cast<int>(rank * args.stages / split_k),
          static_cast<int>((rank + 1) * args.stages / split_k), static_cast<int>(rank)};
}

/// The plan launches no spare blocks, so every block has a first tile.
__device__ inline uint32_t first_tile(const HopperArgs& args) {
  return blockIdx.x / static_cast<uint32_t>(args.split_k);
}

template <class T, class Visit>
__device__ void for_each_work(const HopperArgs& args, Visit visit) {
  const uint32_t tiles = args.row_tiles * args.token_tiles;
  const uint32_t clusters = gridDim.x / static_cast<uint32_t>(args.split_k);
  for (uint32_t tile = first_tile(args); tile < tiles; tile += clusters) {
    visit(work_on<T>(args, tile));
  }
}

}  // namespace tilewright::mx::on_cuda::hopper
