#pragma once

#include "cuda/plan.h"
#include "ops/mhc/post/post.h"

namespace tilewright::mhc {

/// A thread takes one pack of columns of one token, across all streams.
struct CudaPlan {
  int pack;
  bool holds_streams;  ///< In registers. Otherwise it reads them again after it has written.
  cuda::Launch launch;

  cuda::PlanSummary summary() const;
};

CudaPlan make_cuda_plan(const Shape& shape, DType dtype, bool aligned = true);

/// A token's columns are dealt out to `splits` blocks. The number of those, and of their threads,
/// depends on the shape alone, since they group the sums.
struct ColumnSplits {
  int threads;
  int64_t splits;  ///< None if there are no columns.
};

ColumnSplits split_columns(int64_t tokens, int64_t packs);

struct CudaBackwardPlan {
  cuda::Packing packing;
  bool holds_streams;  ///< Otherwise each source of a split has a block of its own.
  int64_t weights;     ///< Of a token.
  int64_t splits;
  cuda::Launch columns;
  cuda::Launch merge;
};

CudaBackwardPlan make_cuda_backward_plan(const Shape& shape, DType dtype, bool identity,
                                         bool aligned);

}  // namespace tilewright::mhc
