// The GPU's plans for everything before a sublayer. What groups a sum depends on the shape and the
// dtype alone.
#pragma once

#include "ops/mhc/post/cuda/post_cuda_plan.h"
#include "ops/mhc/pre/pre.h"

namespace tilewright::mhc {

/// The last may be cut.
inline int64_t vectors_in(int64_t width, DType dtype) {
  return ceil_div(width, cuda::vector_bytes / size_of(dtype));
}

/// What turns a sum over a token's streams into their mean.
inline double per_element(const Shape& shape) {
  return shape.width > 0 ? 1 / static_cast<double>(shape.streams * shape.width) : 0;
}

/// Blocks of one warp, with enough lanes for each token's n x n matrix.
cuda::Launch per_matrix(const char* kernel, const Shape& shape);

cuda::Launch reduce_launch(const Shape& shape, DType dtype);

/// pre_cuda_kernels.h explains the terms.
struct CudaPrePlan {
  int round_shift;
  int64_t split_width;
  int64_t splits;  ///< None if there are no columns.
  int64_t mix_groups;

  /// One for the coefficients. Without any more, the reduction needs a launch of its own.
  int64_t token_blocks;

  cuda::Launch project;
  cuda::Launch coefficients;
};

/// `may_reduce` if h_in is wanted, and it and the streams are aligned vectors.
CudaPrePlan make_cuda_pre_plan(const PreShape& shape, DType dtype, bool may_reduce);

/// Each split of the tokens has a weight's gradient of its own, and those are then added.
struct CudaPreBackwardPlan {
  int64_t strips;  ///< Of a stream's columns.
  int64_t split_tokens;
  int64_t splits;  ///< None if there are no tokens.
  cuda::Launch logits;
  cuda::Launch streams;
};

CudaPreBackwardPlan make_cuda_pre_backward_plan(const PreShape& shape);

}  // namespace tilewright::mhc
