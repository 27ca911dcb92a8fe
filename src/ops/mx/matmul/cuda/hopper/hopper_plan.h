// The Hopper tier's heuristics: which products it takes, with which tile, and how it splits K.
#pragma once

#include "cuda/plan.h"
#include "ops/mx/matmul/cuda/hopper/hopper_tiles.h"
#include "ops/mx/matmul/cuda/workload.h"

namespace tilewright::mx::on_cuda {

struct HopperChoice {
  int tile = 0;     ///< An index into `hopper_tiles`.
  int split_k = 1;  ///< How many blocks share a tile's K. They form a cluster.
  int64_t multiprocessors = 1;

  const HopperTile& shape() const { return hopper_tile(tile); }
  const HopperTile& exact_shape() const { return hopper_tile(exact_twin(tile)); }
  int64_t stages(int64_t k) const { return ceil_div(k, chunk_size * shape().chunks); }

  /// A cluster adds up its parts of K, so each token leaves one result in global memory.
  static int parts() { return 1; }

  /// Whether a block loops over tiles. One that adds up parts of K overwrites its stages to do so,
  /// and can take only one tile.
  bool is_persistent() const { return split_k == 1 && shape().k_groups == 1; }

  cuda::Launch launch(int64_t tiles) const;
};

/// Whether the Hopper kernel can take `work`, given weights that its loaders can read.
bool suits_hopper(const Workload& work, const cuda::Gpu& gpu);

HopperChoice choose_hopper(const Workload& work, bool may_fold, const cuda::Gpu& gpu);

}  // namespace tilewright::mx::on_cuda
