// Plans for products whose group sizes the host never sees. The plans work for any sizes, but
// choose tiles that suit equal groups. Every round of a call has the same launches.
#pragma once

#include "ops/mx/matmul/cuda/bands.h"
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"
#include "ops/mx/matmul/grouped_matmul.h"

namespace tilewright::mx::on_cuda {

/// A launch of a matrix kernel.
struct CudaGroupedProduct {
  TileChoice choice;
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

CudaGroupedPlan make_cuda_grouped_plan(const CudaProduct& product, int64_t groups,
                                       const cuda::Gpu& gpu,
                                       std::optional<ForcedTile> forced = std::nullopt);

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

Workload workload_of(const Groups& groups, MXFormat format, int64_t n, int64_t k);

CudaGroupedProduct product_of(const char* op, const Groups& groups, const Workload& work,
                              bool allows_hopper, const cuda::Gpu& gpu,
                              std::optional<ForcedTile> forced);

}  // namespace tilewright::mx::on_cuda
