#pragma once

#include "ops/finite/tally.h"
#include "tilewright/dtype.h"

namespace tilewright::finite::on_cpu {

/// The most bytes of 16-bit or 32-bit elements that a kernel may get: it counts in lanes that wide.
inline constexpr int64_t cpu_chunk_bytes = 128 << 10;

struct Chunk {
  DType dtype;
  void* data;
  int64_t bytes;
  const void* next;  ///< What will probably be read after it. It need not be valid.
};

struct GradientKernels {
  /// Returns the norm. `counts` comes as zeros.
  double (*measure)(const Chunk& chunk, double norm_type, Counts& counts);

  /// Multiplies the values, and counts the products.
  Counts (*scale)(const Chunk& chunk, const Factor& factor);
};

}  // namespace tilewright::finite::on_cpu
