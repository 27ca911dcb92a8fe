// How a GPU's threads share the columns of a token's streams.
#pragma once

#include "cuda/plan.h"
#include "tilewright/dtype.h"

namespace tilewright::mhc::on_cuda {

/// The number of vectors in a stream. The last one may be partial.
inline int64_t vectors_in(int64_t width, DType dtype) {
  return ceil_div(width, cuda::vector_bytes / size_of(dtype));
}

/// A token's columns are dealt out to `splits` blocks of `threads` threads. Both numbers depend on
/// the shape alone, because they decide how the sums are grouped.
struct ColumnSplits {
  int threads;
  int64_t splits;  ///< Zero if there are no columns.
};

ColumnSplits split_columns(int64_t tokens, int64_t packs);

}  // namespace tilewright::mhc::on_cuda
