// The GPU's plans for mhc_post and its backward pass.
#pragma once

#include "cuda/plan.h"
#include "ops/mhc/post/post.h"

namespace tilewright::mhc::on_cuda {

/// A thread takes one pack of columns of one token, across all streams.
struct CudaPostPlan {
  int pack;
  /// Whether the streams stay in registers. Otherwise a thread reads them again after it has
  /// written, so `out` must not be `x`.
  bool holds_streams;
  cuda::Launch launch;

  cuda::PlanSummary summary() const;
};

CudaPostPlan make_cuda_post_plan(const Shape& shape, DType dtype, bool aligned = true);

struct CudaPostBackwardPlan {
  cuda::Packing packing;
  bool holds_streams;  ///< If false, each source of a split has a block of its own.
  int64_t weights;     ///< The number of weights in a token.
  int64_t splits;
  cuda::Launch columns;
  cuda::Launch merge;
};

CudaPostBackwardPlan make_cuda_post_backward_plan(const Shape& shape, DType dtype, bool identity,
                                                  bool aligned);

}  // namespace tilewright::mhc::on_cuda
