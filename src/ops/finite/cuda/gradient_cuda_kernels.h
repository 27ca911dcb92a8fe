#pragma once

#include "ops/finite/cuda/scan_cuda_kernels.h"

namespace tilewright::finite::on_cuda {

/// A block takes one chunk, with this many vectors a thread.
inline constexpr int chunk_items = 8;
inline constexpr int block_chunk_bytes = scan_threads * chunk_items * cuda::vector_bytes;

/// Part of a list, by value like `Table`. An empty tensor has an entry and no chunks.
struct ChunkTable {
  Table<small_table>::Entry entries[small_table + 1];
  int count;

  // One for each entry, zero at first. Both are null if nobody wants them.
  unsigned long long* nans;
  unsigned long long* infs;
};

struct MeasureArgs {
  ChunkTable table;
  double norm_type;
  double* norms;  ///< One for each chunk.
};

cuda::Kernel<MeasureArgs> measure_kernel();

/// As in `ScaleJob`.
struct ScaleArgs {
  ChunkTable table;
  const void* scalar;
  double max_norm;
};

cuda::Kernel<ScaleArgs> scale_kernel();

}  // namespace tilewright::finite::on_cuda
