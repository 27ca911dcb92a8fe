// mx_matmul for many tokens. It computes the result transposed: tokens run along the vectors and
// weights are broadcast, so that decoded weights keep their stored layout and need no transposing.
//
// An engine has a `format`, a `step` of elements, `decode_to(codes, scales, words)` for a step of
// weights, and `multiply<vectors>` for `panel_rows` of those and that many vectors of tokens.
#pragma once

#include "ops/mx/cpu/decode.h"
#include "ops/mx/cpu/matmul_kernels.h"
#include "ops/mx/plan.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int64_t panel_tokens = 2 * lanes;
static_assert(mx::MatmulPlan::row_granule % panel_tokens == 0);

/// A row of decoded weights. It is a cache line longer than needed, so that rows fall into
/// different cache sets.
template <int64_t step, int64_t step_words>
using PanelRow = mx::Word[round_up(mx::MatmulPlan::max_blocked_depth / step * step_words, 32) + 16];

/// Rows past the last repeat it; their sums go unused.
template <class Engine>
[[gnu::flatten]] void decode_panel(const mx::Weights& weights, int64_t first_row,
                                   typename Engine::Row* panel) {
  constexpr int64_t step_bytes = mx::data_bytes(Engine::format, Engine::step);
  constexpr int64_t step_scales = Engine::step / mx::block_size;
  const int64_t whole_steps = weights.depth / Engine::step;
  const int64_t rest = weights.depth % Engine::step;
  const int64_t next_panel = Engine::panel_rows * weights.data_stride;
  for (int r = 0; r < Engine::panel_rows; ++r) {
    const int64_t row = min(first_row + r, weights.rows - 1);
    const std::uint8_t* codes = weights.data + (row * weights.data_stride);
    const std::uint8_t* scales = weights.scale + (row * weights.scale_stride);

    // These pieces of rows are too short for the hardware to prefetch.
    prefetch(scales, Engine::panel_rows * weights.scale_stride);
    for (int64_t at = 0; at <= whole_steps * step_bytes; at += cache_line) {
      prefetch(codes, next_panel + at);
    }

    mx::Word* words = panel[r];
    for (int64_t step = 0; step < whole_steps; ++step) {
      Engine::decode_to(codes, scales, words);
      codes += step_bytes;
      scales += step_scales;
      words += Engine::step_words;
    }
    if (rest > 0) {
      const PaddedWeights<Engine::format, Engine::step> last(codes, scales, rest);
      Engine::decode_to(last.codes, last.scales, words);
    }
  }
}

template <class Engine>
void multiply_blocked(const mx::Weights& weights, const mx::Word* a, int64_t a_stride,
                      int64_t tokens, float* sums, int64_t sums_stride) {
  static_assert(mx::MatmulPlan::col_granule % Engine::panel_rows == 0);
  static_assert(mx::MatmulPlan::depth_granule % Engine::step == 0);
  const int64_t steps = ceil_div(weights.depth, Engine::step);
  alignas(cache_line) typename Engine::Row panel[Engine::panel_rows];
  for (int64_t row = 0; row < weights.rows; row += Engine::panel_rows) {
    decode_panel<Engine>(weights, row, panel);
    for (int64_t token = 0; token < tokens; token += panel_tokens) {
      auto multiply = Engine::template multiply<2>;
      if (tokens - token <= lanes) multiply = Engine::template multiply<1>;
      multiply(panel, a + (token / panel_tokens * a_stride), steps,
               sums + (row * sums_stride) + token, sums_stride);
    }
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
