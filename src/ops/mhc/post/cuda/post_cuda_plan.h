#pragma once

#include "cuda/plan.h"
#include "ops/mhc/post/post.h"

namespace tilewright::mhc::on_cuda {

/// A thread takes one pack of columns of one token, across all streams.
struct CudaPostPlan {
  int pack;
  bool holds_streams;  ///< In registers. Otherwise it reads them again after it has written.
  cuda::Launch launch;

  cuda::PlanSummary summary() const;
};

CudaPostPlan make_cuda_post_plan(const Shape& shape, DType dtype, bool aligned = true);

struct CudaPostBackwardPlan {
  cuda::Packing packing;
  bool holds_streams;  ///< Otherwise each source of a split has a block of its own.
  int64_t weights;     ///< Of a token.
  int64_t splits;
  cuda::Launch columns;
  cuda::Launch merge;
};

CudaPostBackwardPlan make_cuda_post_backward_plan(const Shape& shape, DType dtype, bool identity,
                                                  bool aligned);

}  // namespace tilewright::mhc::on_cuda
