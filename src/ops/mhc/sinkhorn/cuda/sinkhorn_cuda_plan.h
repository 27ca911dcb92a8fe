// How a GPU's threads share the tokens' n x n matrices.
#pragma once

#include "cuda/plan.h"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_kernels.h"
#include "ops/mhc/streams.h"

namespace tilewright::mhc::on_cuda {

/// Blocks of one warp, with enough lanes for each token's matrix.
constexpr cuda::Launch per_matrix(const char* kernel, const Shape& shape) {
  return cuda::per_thread(kernel, shape.tokens * matrix_lanes(shape.streams), cuda::warp_size);
}

}  // namespace tilewright::mhc::on_cuda
