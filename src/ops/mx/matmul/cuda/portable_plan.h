// The portable tier's heuristics: which tile a product takes, and how it splits K.
#pragma once

#include "cuda/plan.h"
#include "ops/mx/matmul/cuda/portable_tiles.h"
#include "ops/mx/matmul/cuda/workload.h"

namespace tilewright::mx::on_cuda {

struct PortableChoice {
  int tile = 0;     ///< An index into `portable_tiles`.
  int split_k = 1;  ///< How many blocks share a tile's K.

  const PortableTile& shape() const { return portable_tile(tile); }
  int64_t stages(int64_t k) const { return ceil_div(k, chunk_size * shape().chunks()); }

  /// How many partial results each token leaves in global memory.
  int parts() const { return split_k; }

  cuda::Launch launch(int64_t tiles) const;

  /// How many blocks share a multiprocessor.
  int resident(MXFormat format, const cuda::Gpu& gpu) const;
};

PortableChoice choose_portable(const char* op, const Workload& work, const cuda::Gpu& gpu);

}  // namespace tilewright::mx::on_cuda
