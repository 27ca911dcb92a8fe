#pragma once

#include "cuda/plan.h"
#include "ops/scatter/cuda/mean_cuda_kernels.h"
#include "ops/scatter/scatter.h"

namespace tilewright::scatter::on_cuda {

/// The matrix is one run of packs, and a thread takes a few.
struct CudaDivPlan {
  int pack;
  cuda::Launch launch;

  cuda::PlanSummary summary() const;
};

CudaDivPlan make_cuda_div_plan(int64_t rows, int64_t cols, DType dtype, bool aligned = true);

/// Only the launches of one method have blocks.
struct CudaMeanPlan {
  Sizes sizes{};
  bool atomic = false;
  int pack = 1;
  RowLayout layout{};

  // Sorted: the index becomes keys, CUB sorts them, and each segment gathers its rows.
  cuda::Launch keys;
  cuda::Launch offsets;
  cuda::Launch leaves;
  cuda::Launch branches;
  cuda::Launch segments;
  int team = 1;  ///< Lanes for each tile of a segment.

  // Atomic: rows are added as they lie, and the sums divided.
  cuda::Launch add;
  cuda::Launch divide;

  cuda::PlanSummary summary() const;
};

/// `lists` is 1 if all batches share an index, and their number otherwise. Throws if it is too
/// long.
CudaMeanPlan make_cuda_mean_plan(const Shape& shape, int64_t lists, DType dtype, bool deterministic,
                                 bool aligned = true);

/// Sorted, with one element a lane, for the other reductions.
CudaMeanPlan make_cuda_fold_plan(const char* op, const Shape& shape, int64_t lists);

}  // namespace tilewright::scatter::on_cuda
