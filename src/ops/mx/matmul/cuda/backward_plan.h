// The launches of the backward product on a GPU, as a pure function of its shape and the GPU.
#pragma once

#include "ops/mx/matmul/cuda/backward_tiles.h"
#include "ops/mx/matmul/cuda/bands.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"

namespace tilewright::mx::on_cuda {

/// Returns the bands for `rows` rows in `groups` groups, whose tile suits groups of `even_rows`.
Cut backward_cut(int64_t rows, int64_t groups, int64_t even_rows);

/// The bands of mx_grouped_matmul_backward.
Cut grouped_backward_cut(int64_t rows, int64_t groups);

/// What decides a backward product's plan, beside the GPU.
struct BackwardWork {
  int64_t bands = 0;  ///< The most that there can be.
  int tile_tokens = 1;
  int64_t n = 0;
  int64_t k = 0;
  MXFormat format = MXFormat::e2m1;
  int terms = 1;  ///< How many bfloat16 values add up to an element of the gradient.

  // Whether the matrix kernel can use each tensor's addresses and strides. Neither changes how a
  // sum is grouped.
  bool grad_is_aligned = true;
  bool out_is_aligned = true;
};

/// With aligned bfloat16 and enough tokens, the matrix kernel runs alone. Any other gradient first
/// goes through a pass that splits it into aligned bfloat16 terms. A pass after the matrix kernel
/// adds up the parts of N, or only delivers a result that is not aligned.
struct CudaBackwardPlan {
  struct Launches {
    cuda::Launch split;
    cuda::Launch multiply;
    cuda::Launch add;
  };

  BackwardWork work;
  int parts = 1;  ///< How many blocks share a tile's N.
  int part_stages = 0;

  /// How many bands go through the launches at a time. This bounds the scratch memory.
  int64_t round_bands = 1;

  bool splits_grad() const;
  bool adds_parts() const;

  // A round's scratch memory has this many elements for each term, and for each part.
  int64_t term_elements() const;
  int64_t part_elements() const;

  // How many blocks of each launch lie side by side.
  int64_t split_blocks_across() const {
    return ceil_div(work.n, backward_pass_threads * grad_unit);
  }
  int64_t tiles_across() const { return ceil_div(work.k, BackwardTile::columns); }
  int64_t add_blocks_across() const {
    return ceil_div(work.k, backward_pass_threads * result_unit);
  }

  Launches launches(int64_t bands) const;

  /// How many blocks of the matrix kernel share a multiprocessor.
  int resident(const cuda::Gpu& gpu) const;
};

/// Of a test's choice, only the split and the round apply.
CudaBackwardPlan make_cuda_backward_plan(const char* op, const BackwardWork& work,
                                         const cuda::Gpu& gpu,
                                         const std::optional<ForcedTile>& forced = std::nullopt);

}  // namespace tilewright::mx::on_cuda
