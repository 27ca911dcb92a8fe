// The GPU's plan for non_finite_check.
#pragma once

#include <span>

#include "cuda/plan.h"

namespace tilewright::finite::on_cuda {

/// Dense tensors are cut into chunks, one for each warp. A launch takes as many tensors as its
/// argument can list.
struct CudaPlan {
  struct Batch {
    Range tensors;
    cuda::Launch launch;
  };

  std::vector<Batch> batches;

  cuda::PlanSummary summary() const;
};

/// The caller must leave out empty tensors.
CudaPlan make_cuda_plan(std::span<const int64_t> tensor_bytes);

}  // namespace tilewright::finite::on_cuda
