// The launches of mx_matmul on a GPU, as a pure function of its shape and the GPU.
#pragma once

#include "cuda/plan.h"
#include "ops/mx/matmul/cuda/tile_choice.h"
#include "ops/mx/matmul/matmul.h"

namespace tilewright::mx::on_cuda {

/// What decides a product's plan, beside the GPU.
struct CudaProduct {
  Shape shape;
  MXFormat format = MXFormat::e2m1;  ///< Of the weights.

  /// How many bfloat16 values add up to an activation exactly: 2 for float16, 3 for float32.
  int terms = 1;

  bool weights_suit_tma = true;   ///< Whether the copy engine can use their addresses and strides.
  bool may_fold = false;          ///< `fast` was asked for, on dense e4m3 activations.
  bool has_token_scales = false;  ///< The activations have a tensor scale.

  bool allows_hopper() const { return weights_suit_tma && !has_token_scales; }
};

/// One pass packs the activations in the order in which weights decode, and the matrix kernel
/// follows. That kernel treats each term as a token of its own. A last pass adds up the terms and,
/// on the portable tier, the parts of split-K.
///
/// A *folded* plan takes the FP8 route, and starts with a pass that packs the activations as FP8.
/// The usual packing pass then does nothing, unless the first pass found that the operands do not
/// fit FP8.
struct CudaMatmulPlan {
  struct Launches {
    cuda::Launch fold;
    cuda::Launch pack;
    cuda::Launch multiply;
    cuda::Launch combine;
  };

  CudaProduct product;
  TileChoice choice;
  int64_t pack_room = 1;

  /// How many rows of `a` go through the launches at a time. This bounds the scratch memory.
  int64_t round_rows = 0;

  bool folded() const { return choice.hopper() != nullptr && choice.hopper()->shape().folded; }
  int64_t chunks() const { return ceil_div(product.shape.k, chunk_size); }
  bool combines() const { return choice.parts() * product.terms > 1; }

  Launches launches(int64_t rows) const;
  cuda::PlanSummary summary() const;
};

/// These limits bound a round's scratch memory, and keep its count of tokens within 32 bits.
inline constexpr int64_t round_bytes = int64_t{1} << 28;
inline constexpr int64_t max_round_rows = 1 << 16;

/// A test's choice in place of the plan's.
struct ForcedTile {
  int tile;
  int split_k;
  int64_t round_rows = max_round_rows;  ///< For the grouped products.
};

CudaMatmulPlan make_cuda_matmul_plan(const CudaProduct& product, const cuda::Gpu& gpu,
                                     std::optional<ForcedTile> forced = std::nullopt);

// The grouped products' plans use the rest of this file too.

/// K must be below 2^34, since chunks are counted in 32 bits.
inline constexpr int depth_bits = 34;

/// Throws unless `value` is less than 2^`bits`.
void require_below(const char* op, const char* name, int64_t value, int bits);

/// Returns the rows in each of equal rounds, such that a round's packed activations and its terms'
/// results each take up to about `round_bytes`.
int64_t rows_per_round(const Shape& shape, int terms);

/// Chooses the fastest tier that can take `work`, and lets that tier's heuristics choose a tile.
TileChoice choose_tile(const char* op, const Workload& work, bool allows_hopper, bool may_fold,
                       const cuda::Gpu& gpu, const std::optional<ForcedTile>& forced);

/// How many blocks of the packing pass the GPU runs at once.
int64_t pack_room(const cuda::Gpu& gpu);

cuda::Launch pack_launch(int64_t k, int64_t tokens, int64_t room);

}  // namespace tilewright::mx::on_cuda
