// What the MX products' plans and kernels agree on in both tiers. Each tier lists its own tiles, in
// portable_tiles.h and hopper/hopper_tiles.h.
//
// Both tiers compute the result transposed. Weights are the tensor cores' A operand, decoded in
// registers, and activations are the B operand, so one design serves tiles of 8 to 256 tokens. The
// kernels use these words:
//
//   term     one of the bfloat16 values that add up to an activation
//   token    one term of a row of activations
//   pack     to rewrite activations in the order in which a kernel multiplies them
//   round    the rows that go through every launch together, which bounds the scratch memory
//   band     tokens of one group that are multiplied together
//   tile     the part of the result that a block computes
//   panel    a packed or decoded piece of an operand
//   step     the depth that one turn of the innermost loop takes
//   run      32 elements of a row of weights, which one lane decodes
//   chunk    a run for each lane of a quad
//   stage    the chunks that are loaded together, and their place in shared memory
//   split-K  several blocks share a tile, and each sums a part of K
#pragma once

#include "cuda/constants.h"
#include "ops/mx/format/cuda/runs.h"

namespace tilewright::mx::on_cuda {

/// Elements of K that are decoded at once: a run for each lane of a quad.
inline constexpr int chunk_size = 4 * run_size;

/// How many bfloat16 terms add up to a value of `dtype` exactly. Each term is a token of its own.
constexpr int terms_in(DType dtype) {
  return dtype == DType::bfloat16 ? 1 : (dtype == DType::float16 ? 2 : 3);
}

/// Packed activations are stored as [panel][token][this many bytes].
inline constexpr int panel_bytes = 128;
inline constexpr int chunk_words = chunk_size / 2;

/// The words of one packed token.
constexpr int64_t words_in(int64_t k) { return ceil_div(k, chunk_size) * chunk_words; }

inline constexpr int max_tile_tokens = 256;

// The passes that pack activations.
inline constexpr int pack_threads = 128;
inline constexpr int pack_bound = 16;  ///< The exact pass leaves registers for this many blocks.
inline constexpr int pack_chunks = pack_threads / 16;  ///< Chunks for each block of the exact pass.

}  // namespace tilewright::mx::on_cuda
