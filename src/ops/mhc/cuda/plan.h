#pragma once

#include "cuda/plan.h"
#include "ops/mhc/mhc.h"

namespace tilewright::mhc {

/// A thread takes one pack of columns of one token, across all streams.
struct CudaPlan {
  int pack;
  bool holds_streams;  ///< In registers. Otherwise it reads them again after it has written.
  cuda::Launch launch;

  cuda::PlanSummary summary() const;
};

CudaPlan make_cuda_plan(const Shape& shape, DType dtype, bool aligned = true);

}  // namespace tilewright::mhc
