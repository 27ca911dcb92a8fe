// The GPU's plan for softmax_grad_front and softmax_grad.
#pragma once

#include "cuda/plan.h"
#include "ops/softmax/softmax_grad.h"

namespace tilewright::softmax::on_cuda {

/// A block takes one tile of a sum, or one tile each of several short sums. If a sum has more tiles
/// than a cluster has blocks, the tiles' sums are added through memory, and the gradient reads its
/// inputs again.
struct CudaPlan {
  bool along_rows = true;
  int pack = 1;   ///< Elements in one access.
  int items = 1;  ///< Packs of each input for a thread.
  int64_t sums = 0;
  int64_t splits = 1;  ///< Tiles in a sum.

  cuda::Launch tiles;
  cuda::Launch merge{.kernel = "merge"};  ///< Adds the tiles' sums, if they go through memory.
  cuda::Launch apply{.kernel = "apply"};  ///< Computes the gradient after a merge.

  bool is_one_pass() const { return merge.blocks == 0; }

  cuda::PlanSummary summary(Result result) const;
};

CudaPlan make_cuda_plan(Result result, const Shape& shape, DType dtype, const cuda::Gpu& gpu);

}  // namespace tilewright::softmax::on_cuda
