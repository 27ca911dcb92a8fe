// Packs the expert block's activations a word at a time, in the order of bfloat16_decoder.cuh.
#pragma once

#include "ops/mx/experts/cuda/experts_kernels.h"
#include "ops/mx/matmul/cuda/bfloat16_terms.cuh"

namespace tilewright::mx::on_cuda {

/// Each word of a packed row holds two elements: the one that this returns, and the one four places
/// after it. Elements past K must be stored as zero.
__device__ inline int64_t first_element(int64_t word) {
  const auto unit = static_cast<unsigned>(word) / 4 % 16;
  const auto run = static_cast<unsigned>(word) % 4;
  return (word / chunk_words * chunk_size) + (run * run_size) + (unit / 4 * 8) + (unit % 4);
}

/// Stores two values as a word in each term. Only the last term is rounded, so one term is the
/// nearest bfloat16, two terms hold a float16 exactly, and three a float32.
__device__ inline void store_word(const Panels& panels, int64_t row, int64_t word, float low,
                                  float high) {
  constexpr int panel_words = panel_bytes / 4;
  const int64_t token = ((word / panel_words * panels.rows) + row) * panels.terms;
  std::uint32_t* to = panels.words + (token * panel_words) + (word % panel_words);
#pragma unroll 1
  for (int term = 1; term < panels.terms; ++term, to += panel_words) {
    *to = take_term(low) | (take_term(high) << 16);
  }
  *to = cuda::to_bfloat16_pair(low, high);
}

}  // namespace tilewright::mx::on_cuda
