// The forward product for many tokens. A panel of weights is decoded into the L1 cache and serves
// all the tile's tokens. The result is computed transposed: tokens run along the vectors and
// weights are broadcast, so that decoded weights keep their stored layout.
//
// The loop is a template over an `Arithmetic`, which gives the weights' `format` and the elements
// in a `step`. Its `decode_to(codes, scales, words)` decodes a step of weights, and its
// `multiply<vectors>` multiplies `panel_rows` decoded rows by that many vectors of tokens.
#pragma once

#include "ops/mx/format/cpu/decode.h"
#include "ops/mx/matmul/cpu/engine.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int64_t panel_tokens = pack_size;
inline constexpr int64_t blocked_depth = 512;

/// A row of decoded weights. It is a cache line longer than needed, so that rows fall into
/// different cache sets.
template <int64_t step, int64_t step_words>
using PanelRow = mx::Word[round_up(blocked_depth / step * step_words, 32) + 16];

/// Where a micro-kernel puts its sums. Each of its rows has one line of them.
struct SumLines {
  float* first;
  int64_t stride;
  bool adds;  ///< Whether to add to the lines, rather than overwrite them.
};

/// Prefetches the next panel's weights, a few rows in each step of a multiplication. These pieces
/// of rows are too short for the hardware to follow, and asking for all at once would stall.
class Lookahead {
 public:
  Lookahead(const mx::on_cpu::StoredMatrix& rows, int64_t row_bytes, int64_t steps)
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
  mx::on_cpu::StoredMatrix rows_;
  int64_t row_bytes_;
  int64_t quota_;
  int64_t row_ = 0;
};

/// Decodes the panel that starts at `first_row`. If the weights end early, their last row is
/// repeated, and the extra sums are ignored.
template <class Arithmetic>
[[gnu::flatten]] void decode_panel(const mx::on_cpu::StoredMatrix& weights, int64_t first_row,
                                   typename Arithmetic::Row* panel) {
  for (int r = 0; r < Arithmetic::panel_rows; ++r) {
    const int64_t row = min(first_row + r, weights.rows - 1);
    for_each_step<Arithmetic::format, Arithmetic::step>(
        weights.data + (row * weights.data_stride), weights.scale + (row * weights.scale_stride),
        weights.length, [&](int64_t step, const std::uint8_t* codes, const std::uint8_t* scales) {
          Arithmetic::decode_to(codes, scales, panel[r] + (step * Arithmetic::decoded_words));
        });
  }
}

/// Returns the weights of the panel after the one at `row`. The last panel is followed by the first
/// panel of the next part of K.
template <class Arithmetic>
mx::on_cpu::StoredMatrix following(mx::on_cpu::StoredMatrix weights, int64_t row) {
  row += Arithmetic::panel_rows;
  const bool wraps = row >= weights.rows;
  weights.data +=
      wraps ? mx::data_bytes(Arithmetic::format, weights.length) : row * weights.data_stride;
  weights.scale +=
      wraps ? mx::block_count(Arithmetic::format, weights.length) : row * weights.scale_stride;
  weights.rows = Arithmetic::panel_rows;
  return weights;
}

template <class Arithmetic>
void multiply_blocked(const mx::on_cpu::TileProduct& product) {
  const mx::on_cpu::StoredMatrix& weights = product.weights;
  const int64_t steps = ceil_div(weights.length, Arithmetic::step);
  alignas(cache_line) typename Arithmetic::Row panel[Arithmetic::panel_rows];
  for (int64_t row = 0; row < weights.rows; row += Arithmetic::panel_rows) {
    decode_panel<Arithmetic>(weights, row, panel);
    Lookahead lookahead(following<Arithmetic>(weights, row),
                        mx::data_bytes(Arithmetic::format, weights.length), steps);
    for (int64_t token = 0; token < product.tokens; token += panel_tokens) {
      auto multiply = Arithmetic::template multiply<2>;
      if (product.tokens - token <= lanes) multiply = Arithmetic::template multiply<1>;
      multiply(
          panel, product.activations + (token / panel_tokens * product.panel_stride), steps,
          {product.sums + (row * product.sums_stride) + token, product.sums_stride, product.adds},
          lookahead);
    }
  }
}

template <class Arithmetic>
mx::on_cpu::Engine blocked_engine(const char* name) {
  return {.geometry = {.name = name,
                       .max_rows = 128,
                       .max_cols = 192,
                       .max_depth = blocked_depth,
                       .row_granule = panel_tokens,
                       .col_granule = Arithmetic::panel_rows,
                       .step = Arithmetic::step,
                       .step_words = Arithmetic::step_words,
                       .panel_rows = panel_tokens,
                       .transposed = true},
          .pack = Arithmetic::pack,
          .multiply = multiply_blocked<Arithmetic>};
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
