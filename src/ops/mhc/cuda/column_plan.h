// How a GPU's threads share the columns of a token's streams.
#pragma once

#include "cuda/plan.h"
#include "tilewright/dtype.h"

namespace tilewright::mhc::on_cuda {

/// The vectors in a stream, of which the last may be cut.
inline int64_t vectors_in(int64_t width, DType dtype) {
  return ceil_div(width, cuda::vector_bytes / size_of(dtype));
}

/// A token's columns are dealt out to `splits` blocks. The number of those, and of their threads,
/// depends on the shape alone, since they group the sums.
struct ColumnSplits {
  int threads;
  int64_t splits;  ///< None if there are no columns.
};

ColumnSplits split_columns(int64_t tokens, int64_t packs);

}  // namespace tilewright::mhc::on_cuda
