// The launches of mx_matmul on a GPU, as a pure function of its shape and the GPU.
#pragma once

#include "cuda/plan.h"
#include "ops/mx/matmul/cuda/tile_shapes.h"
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
  bool hopper = false;
  int tile = 0;     ///< An index into `hopper_tiles` or `portable_tiles`.
  int split_k = 1;  ///< How many blocks share a tile's K.
  int64_t multiprocessors = 1;

  /// How many rows of `a` go through the launches at a time. This bounds the scratch memory.
  int64_t round_rows = 0;

  bool folded() const { return hopper && hopper_tile().folded; }
  const HopperTile& hopper_tile() const { return hopper_tiles[static_cast<std::size_t>(tile)]; }
  const HopperTile& exact_tile() const {
    return hopper_tiles[static_cast<std::size_t>(exact_twin(tile))];
  }
  int tile_tokens() const;
  int tile_rows() const;
  int64_t chunks() const { return ceil_div(product.shape.k, chunk_size); }
  int64_t stages() const;

  /// How many partial results each term leaves in global memory. Hopper adds its parts within the
  /// cluster.
  int parts() const { return hopper ? 1 : split_k; }
  bool combines() const { return parts() * product.terms > 1; }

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

inline const PortableTile& portable_tile(int tile) {
  return portable_tiles[static_cast<std::size_t>(tile)];
}

/// Returns the smallest tile that holds `tokens`, or else the largest that the GPU has room for.
int portable_tile_for(const char* op, int64_t tokens, const cuda::Gpu& gpu);

/// Returns how many parts to split K into, so that `tiles` tiles fill the GPU.
int portable_split_k(const PortableTile& tile, int64_t tiles, int64_t k, const cuda::Gpu& gpu);

cuda::Launch portable_launch(const PortableTile& tile, int64_t blocks);
cuda::Launch pack_launch(int64_t k, int64_t tokens, int64_t multiprocessors);

}  // namespace tilewright::mx::on_cuda
