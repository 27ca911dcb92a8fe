// The interface of the CPU kernels behind gradient_report, check_and_unscale and clip_to_norm. A
// *chunk* is a fixed part of one tensor, so the number of workers cannot change a norm.
#pragma once

#include "ops/finite/tally.h"
#include "tilewright/dtype.h"

namespace tilewright::finite::on_cpu {

/// The size of a chunk. A kernel may get no more than this of 16-bit or 32-bit elements, because it
/// counts NaNs and Infs in lanes that are only as wide as an element.
inline constexpr int64_t cpu_chunk_bytes = 128 << 10;

struct Chunk {
  DType dtype;
  void* data;
  int64_t bytes;
  const void* next;  ///< What will probably be read after this chunk. It need not be valid.
};

struct GradientKernels {
  /// Returns the chunk's norm, and counts its NaNs and Infs in `counts`, which must arrive as
  /// zeros.
  double (*measure)(const Chunk& chunk, double norm_type, Counts& counts);

  /// Multiplies the chunk in place, and counts the NaNs and Infs among the products.
  Counts (*scale)(const Chunk& chunk, const Factor& factor);
};

}  // namespace tilewright::finite::on_cpu
