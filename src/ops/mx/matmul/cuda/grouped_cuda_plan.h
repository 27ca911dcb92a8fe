// Plans for products whose group sizes the host never sees. The plans work for any sizes, but
// choose tiles that suit equal groups. Every round of a call has the same launches.
#pragma once

#include "ops/mx/matmul/cuda/bands.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "ops/mx/matmul/grouped_matmul.h"

namespace tilewright::mx::on_cuda {

/// A launch of the portable matrix kernel.
struct CudaGroupedProduct {
  int tile = 0;
  int split_k = 1;
  Cut cut;
  cuda::Launch launch;
};

/// Each round lists its bands, and then packs, multiplies and combines as mx_matmul does.
struct CudaGroupedPlan {
  int64_t round_rows = 0;
  cuda::Launch pack;
  CudaGroupedProduct product;
  cuda::Launch combine;  ///< It has no blocks if the product writes the result itself.
};

CudaGroupedPlan make_cuda_grouped_plan(const Shape& shape, int64_t groups, int terms,
                                       const cuda::Gpu& gpu,
                                       std::optional<ForcedTile> forced = std::nullopt,
                                       MXFormat format = MXFormat::e2m1);

// The experts' plan uses the rest of this file too.

/// The groups of one round.
struct Groups {
  int64_t rows;
  int64_t count;
  int terms;
  int64_t even_rows;  ///< The rows of each group that has any, if they are spread evenly.
  int64_t busy;       ///< How many groups would then have rows.
};

/// The most rows that a round may have.
int64_t most_rows(const std::optional<ForcedTile>& forced);

Cut cut_of(int64_t rows, int64_t groups, int terms, int tile_tokens);

/// Plans one launch in which `matrices` matrices, of `n` rows each, multiply the same activations.
CudaGroupedProduct product_of(const char* op, const Groups& groups, int matrices, MXFormat format,
                              int64_t n, int64_t k, const cuda::Gpu& gpu,
                              std::optional<ForcedTile> forced);

}  // namespace tilewright::mx::on_cuda
