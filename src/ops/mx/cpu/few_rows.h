// mx_matmul for a few tokens: dot products along K, with weights that never leave the registers.
#pragma once

#include "ops/mx/cpu/engines.h"
#include "ops/mx/cpu/matmul_kernels.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Multiplies `tokens` rows of a with every weight row, `rows` of those at a time.
template <class Engine, int tokens, int rows>
[[gnu::flatten]] void multiply_tokens(const mx::Weights& weights, const mx::Word* a,
                                      int64_t a_stride, float* sums, int64_t sums_stride) {
  constexpr int64_t block_bytes = mx::data_bytes(Engine::format, mx::block_size);
  constexpr int64_t block_words = Engine::block_vectors * lanes;
  const int64_t whole_blocks = weights.depth / mx::block_size;

  // The rows that go together lie far apart, so each is a long stream for the hardware to prefetch.
  const int64_t spacing = ceil_div(weights.rows, rows);
  for (int64_t first = 0; first < spacing; ++first) {
    const std::uint8_t* codes[rows];
    const std::uint8_t* scales[rows];
    TILEWRIGHT_UNROLL
    for (int r = 0; r < rows; ++r) {
      const int64_t row = min(first + (r * spacing), weights.rows - 1);
      codes[r] = weights.data + (row * weights.data_stride);
      scales[r] = weights.scale + (row * weights.scale_stride);
    }

    F32 partial[rows][tokens] = {};
    const auto add_block = [&](int r, const std::uint8_t* block_codes, int64_t block) {
      const typename Engine::Block values = Engine::decode(block_codes, scales[r][block]);
      TILEWRIGHT_UNROLL
      for (int v = 0; v < Engine::block_vectors; ++v) {
        TILEWRIGHT_UNROLL
        for (int t = 0; t < tokens; ++t) {
          const mx::Word* words = a + (t * a_stride) + (block * block_words) + (v * lanes);
          partial[r][t] = Engine::multiply_add(values[v], load_vector<F32>(words), partial[r][t]);
        }
      }
    };
    for (int64_t block = 0; block < whole_blocks; ++block) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) add_block(r, codes[r] + (block * block_bytes), block);
    }
    if (const int64_t rest = weights.depth % mx::block_size; rest > 0) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        const PaddedBlock<Engine::format> last(codes[r] + (whole_blocks * block_bytes), rest);
        add_block(r, last.codes, whole_blocks);
      }
    }

    TILEWRIGHT_UNROLL
    for (int r = 0; r < rows; ++r) {
      const int64_t row = first + (r * spacing);
      if (row >= weights.rows) continue;
      TILEWRIGHT_UNROLL
      for (int t = 0; t < tokens; ++t) sums[(row * sums_stride) + t] += sum_lanes(partial[r][t]);
    }
  }
}

template <class Engine>
void multiply_few_rows(const mx::Weights& weights, const mx::Word* a, int64_t a_stride,
                       int64_t tokens, float* sums, int64_t sums_stride) {
  constexpr int rows = registers / 8;  // so that half the registers hold sums
  constexpr std::array by_tokens{multiply_tokens<Engine, 1, 4>, multiply_tokens<Engine, 2, 4>,
                                 multiply_tokens<Engine, 3, rows>,
                                 multiply_tokens<Engine, 4, rows>};
  for (int64_t token = 0; token < tokens; token += 4) {
    by_tokens[min<int64_t>(tokens - token, 4) - 1](weights, a + (token * a_stride), a_stride,
                                                   sums + token, sums_stride);
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
