// mx_matmul for many tokens. It computes the result transposed: tokens run along the vectors and
// weights are broadcast, so that decoded weights keep their stored layout and need no transposing.
//
// An engine has a `format`, a `step` of elements, `decode_to(codes, scales, words)` for a step of
// weights, and `multiply<vectors>` for `panel_rows` of those and that many vectors of tokens.
#pragma once

#include "ops/mx/format/cpu/decode.h"
#include "ops/mx/matmul/cpu/matmul_kernels.h"
#include "ops/mx/matmul/matmul_plan.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int64_t panel_tokens = 2 * lanes;
static_assert(mx::MatmulPlan::row_granule % panel_tokens == 0);

/// A row of decoded weights. It is a cache line longer than needed, so that rows fall into
/// different cache sets.
template <int64_t step, int64_t step_words>
using PanelRow = mx::Word[round_up(mx::MatmulPlan::max_blocked_depth / step * step_words, 32) + 16];

/// Prefetches the next panel's weights, a few rows in each step of a multiplication. These pieces
/// of rows are too short for the hardware to follow, and asking for all at once would stall.
class Lookahead {
 public:
  Lookahead(const mx::Weights& rows, int64_t row_bytes, int64_t steps)
      : rows_(rows), row_bytes_(row_bytes), quota_(ceil_div(rows.rows, steps)) {}

  TILEWRIGHT_INLINE void step() {
    for (const int64_t end = min(row_ + quota_, rows_.rows); row_ < end; ++row_) {
      prefetch(rows_.scale, row_ * rows_.scale_stride);
      for (int64_t at = 0; at <= row_bytes_; at += cache_line) {
        prefetch(rows_.data, (row_ * rows_.data_stride) + at);
      }
    }
  }

 private:
  mx::Weights rows_;
  int64_t row_bytes_;
  int64_t quota_;
  int64_t row_ = 0;
};

/// Rows past the last repeat it; their sums go unused.
template <class Engine>
[[gnu::flatten]] void decode_panel(const mx::Weights& weights, int64_t first_row,
                                   typename Engine::Row* panel) {
  constexpr int64_t step_bytes = mx::data_bytes(Engine::format, Engine::step);
  constexpr int64_t step_scales = Engine::step / mx::block_size;
  const int64_t whole_steps = weights.depth / Engine::step;
  const int64_t rest = weights.depth % Engine::step;
  for (int r = 0; r < Engine::panel_rows; ++r) {
    const int64_t row = min(first_row + r, weights.rows - 1);
    const std::uint8_t* codes = weights.data + (row * weights.data_stride);
    const std::uint8_t* scales = weights.scale + (row * weights.scale_stride);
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

/// The panel after the one at `row`. After the last, that is the first of the next part of K.
template <class Engine>
mx::Weights following(mx::Weights weights, int64_t row) {
  row += Engine::panel_rows;
  const bool wraps = row >= weights.rows;
  weights.data += wraps ? mx::data_bytes(Engine::format, weights.depth) : row * weights.data_stride;
  weights.scale += wraps ? weights.depth / mx::block_size : row * weights.scale_stride;
  weights.rows = Engine::panel_rows;
  return weights;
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
    Lookahead lookahead(following<Engine>(weights, row),
                        mx::data_bytes(Engine::format, weights.depth), steps);
    for (int64_t token = 0; token < tokens; token += panel_tokens) {
      auto multiply = Engine::template multiply<2>;
      if (tokens - token <= lanes) multiply = Engine::template multiply<1>;
      multiply(panel, a + (token / panel_tokens * a_stride), steps,
               sums + (row * sums_stride) + token, sums_stride, lookahead);
    }
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
