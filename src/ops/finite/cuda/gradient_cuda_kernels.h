// The arguments of the GPU kernels behind gradient_report, check_and_unscale and clip_to_norm.
#pragma once

#include "ops/finite/cuda/scan_cuda_kernels.h"

namespace tilewright::finite::on_cuda {

/// A block takes one chunk, and each of its threads takes this many vectors.
inline constexpr int chunk_items = 8;
inline constexpr int block_chunk_bytes = scan_threads * chunk_items * cuda::vector_bytes;

/// Part of a list, passed by value like `Table`. An empty tensor has an entry but no chunks.
struct ChunkTable {
  Table<small_table>::Entry entries[small_table + 1];
  int count;

  // Each array has a count for each entry, which starts at zero. Both are null if no counts are
  // wanted.
  unsigned long long* nans;
  unsigned long long* infs;
};

struct MeasureArgs {
  ChunkTable table;
  double norm_type;
  double* norms;  ///< One for each chunk.
};

cuda::Kernel<MeasureArgs> measure_kernel();

/// `scalar` and `max_norm` mean what they do in `ScaleJob`. A table without counts asks for
/// clipping.
struct ScaleArgs {
  ChunkTable table;
  const void* scalar;
  double max_norm;
};

cuda::Kernel<ScaleArgs> scale_kernel();

}  // namespace tilewright::finite::on_cuda
