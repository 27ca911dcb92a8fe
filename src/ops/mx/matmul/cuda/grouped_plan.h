// Plans for products whose groups the host never sees. They allow for any sizes of the groups, and
// choose tiles for even ones. Every round of a call has the same launches.
#pragma once

#include "ops/mx/experts/experts.h"
#include "ops/mx/matmul/cuda/plan.h"
#include "ops/mx/matmul/cuda/spans.h"

namespace tilewright::mx {

/// A launch of the portable matrix kernel.
struct CudaGroupedProduct {
  int tile = 0;
  int split = 1;
  Cut cut;
  cuda::Launch launch;
};

/// List the spans, then as for mx_matmul.
struct CudaGroupedPlan {
  int64_t round_rows = 0;
  cuda::Launch prepare;
  CudaGroupedProduct product;
  cuda::Launch combine;  ///< None if the product writes the result itself.
};

CudaGroupedPlan make_cuda_grouped_plan(const Shape& shape, int64_t groups, int terms,
                                       const cuda::Gpu& gpu,
                                       std::optional<ForcedTile> forced = std::nullopt);

/// For mx_grouped_matmul_backward, which has no rounds.
Cut make_cuda_backward_cut(int64_t rows, int64_t groups);

/// Route, multiply by gate and up, activate, multiply by down, and mix each token's slots.
struct CudaExpertsPlan {
  int64_t round_tokens = 0;
  cuda::Launch route;
  CudaGroupedProduct gate_and_up;
  cuda::Launch activate;
  CudaGroupedProduct down;  ///< With the same tile and cut.
  cuda::Launch mix;

  // The backward pass has these, and products of its own, in place of `activate` and `down`.
  Cut backward;
  cuda::Launch differentiate;
};

CudaExpertsPlan make_cuda_experts_plan(const char* op, const ExpertsShape& shape, int terms,
                                       const cuda::Gpu& gpu,
                                       std::optional<ForcedTile> forced = std::nullopt);

}  // namespace tilewright::mx
