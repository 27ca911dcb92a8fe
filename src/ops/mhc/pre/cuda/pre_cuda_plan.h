// The GPU's plans for everything before a sublayer. What groups a sum depends on the shape and the
// dtype alone.
#pragma once

#include "ops/mhc/cuda/column_plan.h"
#include "ops/mhc/pre/pre.h"

namespace tilewright::mhc::on_cuda {

/// What turns a sum over a token's streams into their mean.
inline double per_element(const Shape& shape) {
  return shape.width > 0 ? 1 / static_cast<double>(shape.streams * shape.width) : 0;
}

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

}  // namespace tilewright::mhc::on_cuda
