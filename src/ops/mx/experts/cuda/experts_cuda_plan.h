// The launches of the expert block on a GPU, which are the same for any routing.
#pragma once

#include "ops/mx/experts/experts.h"
#include "ops/mx/matmul/cuda/grouped_cuda_plan.h"

namespace tilewright::mx::on_cuda {

/// Each round routes its tokens, multiplies by gate and up, activates, multiplies by down, and
/// mixes each token's slots.
struct CudaExpertsPlan {
  int64_t round_tokens = 0;
  cuda::Launch route;
  CudaGroupedProduct gate_and_up;
  cuda::Launch activate;
  CudaGroupedProduct down;  ///< It has the same tile and cut as `gate_and_up`.
  cuda::Launch mix;

  // The backward pass uses these two, and products of its own, in place of `activate` and `down`.
  Cut backward;
  cuda::Launch differentiate;
};

CudaExpertsPlan make_cuda_experts_plan(const char* op, const ExpertsShape& shape, int terms,
                                       const cuda::Gpu& gpu,
                                       std::optional<ForcedTile> forced = std::nullopt,
                                       MXFormat format = MXFormat::e2m1);

}  // namespace tilewright::mx::on_cuda
