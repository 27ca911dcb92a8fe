// The GPU's plans for the scatter family: which kernels are launched, and with how many threads.
#pragma once

#include "cuda/plan.h"
#include "ops/scatter/cuda/mean_cuda_kernels.h"
#include "ops/scatter/scatter.h"

namespace tilewright::scatter::on_cuda {

/// The matrix is treated as one sequence of packs, of which each thread takes a few.
struct CudaDivPlan {
  int pack;
  cuda::Launch launch;

  cuda::PlanSummary summary() const;
};

CudaDivPlan make_cuda_div_plan(int64_t rows, int64_t cols, DType dtype, bool aligned = true);

/// The plan of a sum or a mean. The launches of the method that was not chosen are empty.
struct CudaMeanPlan {
  Sizes sizes{};
  bool atomic = false;
  int pack = 1;
  RowLayout layout{};

  // The sorted method turns the index into keys, sorts them with CUB, and has each segment gather
  // its rows.
  cuda::Launch keys;
  cuda::Launch offsets;
  cuda::Launch leaves;
  cuda::Launch branches;
  cuda::Launch segments;
  int team = 1;                     ///< Lanes for each tile of a segment.
  int node_team = cuda::warp_size;  ///< Lanes for each tile of a leaf or a branch.

  // The atomic method adds the rows in the order in which they are stored, and then divides the
  // sums.
  cuda::Launch add;
  cuda::Launch divide;

  cuda::PlanSummary summary() const;
};

/// `lists` is 1 if all batches share an index, and otherwise the number of batches. Throws if the
/// index's entries or segments do not fit in 32 bits.
CudaMeanPlan make_cuda_mean_plan(const Shape& shape, int64_t lists, DType dtype, bool deterministic,
                                 bool aligned = true);

/// The plan of the other reductions, which always sort, and give each lane `pack` elements.
CudaMeanPlan make_cuda_fold_plan(const char* op, const Shape& shape, int64_t lists, int pack = 1);

/// A fold's plan with a larger pack, which must divide the width. A team has fewer lanes, but reads
/// as many rows side by side as before, so every sum keeps its order and its bits.
CudaMeanPlan widened(CudaMeanPlan plan, int pack);

}  // namespace tilewright::scatter::on_cuda
