// mx_matmul for many tokens. It computes the result transposed: tokens run along the vectors and
// weights are broadcast, so that decoded weights keep their stored layout and need no transposing.
#pragma once

#include "ops/mx/cpu/engines.h"
#include "ops/mx/cpu/matmul_kernels.h"
#include "ops/mx/plan.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

// Three quarters of the registers hold sums.
inline constexpr int panel_rows = registers * 3 / 8;
inline constexpr int64_t panel_tokens = 2 * lanes;
static_assert(mx::MatmulPlan::col_granule % panel_rows == 0);
static_assert(mx::MatmulPlan::row_granule % panel_tokens == 0);

/// Decoded weights. The rows are a cache line longer than needed, to fall into different cache
/// sets.
struct alignas(cache_line) Panel {
  float words[panel_rows][mx::MatmulPlan::max_blocked_depth + 16];
};

/// Rows past the last repeat it; their sums go unused.
template <class Engine>
[[gnu::flatten]] void decode_panel(const mx::Weights& weights, int64_t first_row, Panel& panel) {
  constexpr int64_t block_bytes = mx::data_bytes(Engine::format, mx::block_size);
  const int64_t whole_blocks = weights.depth / mx::block_size;
  const int64_t rest = weights.depth % mx::block_size;
  const int64_t next_panel = panel_rows * weights.data_stride;
  for (int r = 0; r < panel_rows; ++r) {
    const int64_t row = min(first_row + r, weights.rows - 1);
    const std::uint8_t* codes = weights.data + (row * weights.data_stride);
    const std::uint8_t* scales = weights.scale + (row * weights.scale_stride);

    // These pieces of rows are too short for the hardware to prefetch.
    prefetch(scales, panel_rows * weights.scale_stride);
    for (int64_t at = 0; at <= whole_blocks * block_bytes; at += cache_line) {
      prefetch(codes, next_panel + at);
    }

    float* words = panel.words[r];
    const auto decode = [&](const std::uint8_t* block_codes, int64_t block) {
      const typename Engine::Block values = Engine::decode(block_codes, scales[block]);
      TILEWRIGHT_UNROLL
      for (int v = 0; v < Engine::block_vectors; ++v, words += lanes)
        store_vector(words, values[v]);
    };
    for (int64_t block = 0; block < whole_blocks; ++block)
      decode(codes + (block * block_bytes), block);
    if (rest > 0) {
      decode(PaddedBlock<Engine::format>(codes + (whole_blocks * block_bytes), rest).codes,
             whole_blocks);
    }
  }
}

/// A panel of weights times `vectors` vectors of tokens.
template <F32 (*multiply_add)(F32, F32, F32), int vectors>
[[gnu::flatten, gnu::noinline]] void multiply_panels(const Panel& weights, const mx::Word* a,
                                                     int64_t words, float* sums,
                                                     int64_t sums_stride) {
  F32 partial[panel_rows][vectors] = {};
#pragma GCC unroll 4
  for (int64_t word = 0; word < words; ++word) {
    F32 tokens[vectors];
    TILEWRIGHT_UNROLL
    for (int v = 0; v < vectors; ++v)
      tokens[v] = load_vector<F32>(a + (word * panel_tokens) + (v * lanes));
    TILEWRIGHT_UNROLL
    for (int r = 0; r < panel_rows; ++r) {
      const F32 weight = as<F32>(U32{} + load_vector<mx::Word>(&weights.words[r][word]));
      TILEWRIGHT_UNROLL
      for (int v = 0; v < vectors; ++v)
        partial[r][v] = multiply_add(weight, tokens[v], partial[r][v]);
    }
  }
  TILEWRIGHT_UNROLL
  for (int r = 0; r < panel_rows; ++r) {
    TILEWRIGHT_UNROLL
    for (int v = 0; v < vectors; ++v) {
      float* at = sums + (r * sums_stride) + (v * lanes);
      store_vector(at, load_vector<F32>(at) + partial[r][v]);
    }
  }
}

template <class Engine>
void multiply_blocked(const mx::Weights& weights, const mx::Word* a, int64_t a_stride,
                      int64_t tokens, float* sums, int64_t sums_stride) {
  const int64_t words = mx::block_count(weights.depth) * Engine::block_vectors * lanes;
  Panel panel;
  for (int64_t row = 0; row < weights.rows; row += panel_rows) {
    decode_panel<Engine>(weights, row, panel);
    for (int64_t token = 0; token < tokens; token += panel_tokens) {
      const auto multiply = tokens - token > lanes ? multiply_panels<Engine::multiply_add, 2>
                                                   : multiply_panels<Engine::multiply_add, 1>;
      multiply(panel, a + (token / panel_tokens * a_stride), words,
               sums + (row * sums_stride) + token, sums_stride);
    }
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
