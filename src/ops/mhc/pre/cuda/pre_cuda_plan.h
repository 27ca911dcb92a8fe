// The GPU's plans for mhc_pre and its backward pass. How sums are grouped depends on the shape and
// the dtype alone.
#pragma once

#include "ops/mhc/cuda/column_plan.h"
#include "ops/mhc/pre/pre.h"

namespace tilewright::mhc::on_cuda {

/// The factor that turns a sum over a token's n * D elements into their mean.
inline double per_element(const Shape& shape) {
  return shape.width > 0 ? 1 / static_cast<double>(shape.streams * shape.width) : 0;
}

/// pre_cuda_kernels.h defines rounds, splits and groups of mixes.
struct CudaPrePlan {
  int round_shift;
  int64_t split_width;
  int64_t splits;  ///< Zero if there are no columns.
  int64_t mix_groups;

  /// Blocks for each token in the `coefficients` launch. The first writes the coefficients. If it
  /// is the only one, h_in needs a launch of its own.
  int64_t token_blocks;

  cuda::Launch project;
  cuda::Launch coefficients;
};

/// `may_reduce` says that h_in is wanted, and that both h_in and the streams are aligned vectors.
CudaPrePlan make_cuda_pre_plan(const PreShape& shape, DType dtype, bool may_reduce);

/// Each split of the tokens sums its own gradient of the weight, and those gradients are then
/// added.
struct CudaPreBackwardPlan {
  int64_t strips;  ///< Strips of columns in a stream.
  int64_t split_tokens;
  int64_t splits;  ///< Zero if there are no tokens.
  cuda::Launch logits;
  cuda::Launch streams;
};

CudaPreBackwardPlan make_cuda_pre_backward_plan(const PreShape& shape);

}  // namespace tilewright::mhc::on_cuda
