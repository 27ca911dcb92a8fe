// The order in which a block takes its tiles. Loaders and multipliers each walk it on their own.
#pragma once

#include "ops/mx/matmul/cuda/hopper/stage_ring.cuh"
#include "ops/mx/matmul/cuda/result_tiles.cuh"

namespace tilewright::mx::on_cuda::hopper {

/// One block's share of one tile.
struct Work {
  int row;
  int token;
  int tokens;  ///< It is zero in a spare band.
  int group;
  bool has_weights;  ///< Without weights, the work has no stages and its results are zero.
  int first_stage;
  int end_stage;
  int rank;  ///< The block's rank in its cluster.
};

/// A band's tiles are numbered together, so that the blocks at work share a few groups' weights and
/// tokens in the L2 cache, and all spare tiles come last.
template <class T>
__device__ Work work_on(const HopperArgs& args, uint32_t tile) {
  const uint32_t row_tiles = args.row_tiles;
  uint32_t row_tile = tile % row_tiles;
  Band band;
  if (T::is_grouped(args)) {
    band = args.bands[tile / row_tiles];
  } else {
    const TilePosition at = tile_position(tile, row_tiles, args.token_tiles);
    const int first = static_cast<int>(at.token_tile) * T::tokens;
    row_tile = at.row_tile;
    band = {first, min(args.tokens - first, T::tokens), 0};
  }

  const int row = static_cast<int>(row_tile) * (T::is_gated(args) ? T::rows / 2 : T::rows);
  const bool has_weights = band.group != Band::no_group && row < args.n;
  const uint32_t stages = has_weights ? args.stages : 0;
  const uint32_t split_k = args.split_k;
  const uint32_t rank = blockIdx.x % split_k;
  return {.row = row,
          .token = static_cast<int>(band.first),
          .tokens = band.count,
          .group = max(band.group, 0),
          .has_weights = has_weights,
          .first_stage = static_cast<int>(rank * stages / split_k),
          .end_stage = static_cast<int>((rank + 1) * stages / split_k),
          .rank = static_cast<int>(rank)};
}

__device__ inline uint32_t first_tile(const HopperArgs& args) {
  return blockIdx.x / static_cast<uint32_t>(args.split_k);
}

template <class T, class Visit>
__device__ void for_each_work(const HopperArgs& args, Visit visit) {
  const uint32_t tiles = args.row_tiles * args.token_tiles;
  const uint32_t clusters = gridDim.x / static_cast<uint32_t>(args.split_k);
  if (T::is_grouped(args)) wait_for_previous_kernel();  // An earlier kernel lists the bands.
  for (uint32_t tile = first_tile(args); tile < tiles; tile += clusters) {
    const Work work = work_on<T>(args, tile);
    if (work.tokens == 0) break;
    visit(work);
  }
}

/// The address of the first scale in a row of the work's group.
__device__ inline const uint8_t* scales_of(const HopperWeights& weights, const Work& work,
                                           int row) {
  return weights.scales + (work.group * weights.scale_group_stride) +
         (int64_t{row} * weights.scale_stride);
}

/// How many bytes into an aligned word a row's scales start.
__device__ inline int skew_of(const uint8_t* scales) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(scales) % 4);
}

}  // namespace tilewright::mx::on_cuda::hopper
