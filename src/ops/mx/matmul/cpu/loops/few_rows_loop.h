// The forward product for a few tokens: dot products along K, with weights that are decoded in
// registers as they are used.
//
// The loop is a template over an `Arithmetic`, which gives the weights' `format` and the elements
// in a `step`. Its `decode(codes, scales)` decodes a step of weights, and its `add(decoded, words,
// sum)` multiplies that step by the `step_words` words that `pack` made of a token.
//
// An `Arithmetic` may also have a `shortcut` for up to `shortcut_tokens` tokens: a cheaper decoder
// that works only for usual values. It either gives the same bits or reports failure, in which case
// the ordinary loop takes over.
#pragma once

#include "ops/mx/format/cpu/decode.h"
#include "ops/mx/matmul/cpu/engine.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

template <class Arithmetic, int tokens>
concept HasShortcut = (tokens <= Arithmetic::shortcut_tokens);

/// Ends a shortcut: copies `partial` to `sums`, or returns false if their total is NaN.
template <int rows, int tokens>
TILEWRIGHT_INLINE bool keep_unless_nan(const F32 (&partial)[rows][tokens],
                                       F32 (&sums)[rows][tokens]) {
  F32 all{};
  TILEWRIGHT_UNROLL
  for (int i = 0; i < rows * tokens; ++i) all += partial[i / tokens][i % tokens];
  if (__builtin_isnan(sum_lanes(all))) return false;
  TILEWRIGHT_UNROLL
  for (int i = 0; i < rows * tokens; ++i) {
    sums[i / tokens][i % tokens] = partial[i / tokens][i % tokens];
  }
  return true;
}

/// How to prefetch while a row of weights is read. The first prefetch is `start` bytes past the
/// row's beginning, and each cache line that is read moves it on by `pace` bytes. Scales are
/// prefetched `scales_start` bytes ahead.
struct Fetch {
  int64_t start;
  int64_t pace;
  int64_t scales_start;
};

/// Multiplies `tokens` tokens by all the weight rows, taking `rows` weight rows at a time.
template <class Arithmetic, int tokens, int rows>
[[gnu::flatten]] void multiply_tokens(const mx::on_cpu::TileProduct& product, Fetch fetch) {
  const mx::on_cpu::StoredMatrix weights = product.weights;
  const mx::Word* a = product.activations;
  const int64_t a_stride = product.panel_stride;
  constexpr int64_t step_bytes = mx::data_bytes(Arithmetic::format, Arithmetic::step);
  constexpr int64_t step_scales = mx::block_count(Arithmetic::format, Arithmetic::step);
  const int64_t whole_steps = weights.length / Arithmetic::step;
  bool by_shortcut = HasShortcut<Arithmetic, tokens>;  // The first failure turns it off.

  // The rows that are multiplied together lie far apart. Each then continues into its neighbour on
  // the next turn, which gives the hardware prefetcher long streams.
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

    int64_t ahead = fetch.start;
    for (int64_t at = 0; at <= whole_steps * step_scales; at += cache_line) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) prefetch(scales[r], fetch.scales_start + at);
    }
    F32 partial[rows][tokens] = {};
    const auto add_step = [&](int r, const auto& decoded, int64_t step) {
      TILEWRIGHT_UNROLL
      for (int t = 0; t < tokens; ++t) {
        partial[r][t] = Arithmetic::add(
            decoded, a + (t * a_stride) + (step * Arithmetic::step_words), partial[r][t]);
      }
    };
    if constexpr (HasShortcut<Arithmetic, tokens>) {
      by_shortcut =
          by_shortcut && Arithmetic::shortcut(codes, scales, whole_steps, a, a_stride, partial);
    }
    for (int64_t step = by_shortcut ? whole_steps : 0; step < whole_steps; ++step) {
      const int64_t at = step * step_bytes;
      if (at % cache_line == 0) {  // The hardware prefetcher does not run far enough ahead.
        TILEWRIGHT_UNROLL
        for (int r = 0; r < rows; ++r) prefetch(codes[r], ahead);
        ahead += fetch.pace;
      }
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        add_step(r, Arithmetic::decode(codes[r] + at, scales[r] + (step * step_scales)), step);
      }
    }
    if (const int64_t rest = weights.length % Arithmetic::step; rest > 0) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        const PaddedStep<Arithmetic::format, Arithmetic::step> last(
            codes[r] + (whole_steps * step_bytes), scales[r] + (whole_steps * step_scales), rest);
        add_step(r, Arithmetic::decode(last.codes, last.scales), whole_steps);
      }
    }

    TILEWRIGHT_UNROLL
    for (int r = 0; r < rows; ++r) {
      const int64_t row = first + (r * spacing);
      if (row >= weights.rows) continue;
      const F32 totals = sum_lanes_of_each(std::to_array(partial[r]));
      float* own = product.sums + (row * product.sums_stride);
      constexpr int64_t bytes = tokens * bytes_of<float>;
      store_bytes(own, as<U8>(product.adds ? as<F32>(load_bytes(own, bytes)) + totals : totals),
                  bytes);
    }
  }
}

/// How many weight rows to take at a time: the most that leave registers for the sums and for
/// decoding.
template <class Arithmetic, int tokens>
constexpr int rows_for() {
  if (tokens > 1 && HasShortcut<Arithmetic, tokens>) return 3;
  return tokens <= 2 ? 4 : registers / 8;
}

template <class Arithmetic>
void multiply_few_rows(const mx::on_cpu::TileProduct& product) {
  const mx::on_cpu::StoredMatrix& weights = product.weights;
  const int64_t tokens = product.tokens;
  // This is the most tokens in one pass. A row's totals must fit in one vector.
  constexpr int most = registers >= 32 && lanes >= 8 ? 6 : 4;
  constexpr auto by_tokens = []<int... less>(std::integer_sequence<int, less...>) {
    return std::array{multiply_tokens<Arithmetic, less + 1, rows_for<Arithmetic, less + 1>()>...};
  }(std::make_integer_sequence<int, most>{});
  if (tokens <= most) {
    return by_tokens[tokens - 1](product,
                                 {1024, cache_line, max<int64_t>(weights.scale_stride, 256)});
  }

  // More tokens take several passes over each chunk of rows. Each pass prefetches its share of the
  // next chunk, so that memory stays busy during all of them.
  constexpr int64_t chunk_rows = 24;
  const Split passes(tokens, ceil_div(tokens, most));
  const int64_t part = ceil_div(mx::data_bytes(Arithmetic::format, weights.length), passes.workers);
  for (int64_t row = 0; row < weights.rows; row += chunk_rows) {
    mx::on_cpu::TileProduct chunk = product;
    chunk.weights.data += row * weights.data_stride;
    chunk.weights.scale += row * weights.scale_stride;
    chunk.weights.rows = min(chunk_rows, weights.rows - row);
    for (int64_t pass = 0; pass < passes.workers; ++pass) {
      const Range own = passes.share(pass);
      chunk.activations = product.activations + (own.begin * product.panel_stride);
      chunk.sums = product.sums + (row * product.sums_stride) + own.begin;
      by_tokens[own.size() - 1](
          chunk, {(chunk_rows * weights.data_stride) + (pass * part),
                  ceil_div(cache_line, passes.workers), chunk_rows * weights.scale_stride});
    }
  }
}

template <class Arithmetic>
mx::on_cpu::Engine few_rows_engine(const char* name, const mx::Shape& shape) {
  const int64_t tokens = max<int64_t>(shape.m, 1);
  // Long pieces of a row are read faster, so we take as much depth as 128 KiB of float32
  // activations allow, within limits.
  const int64_t depth = min<int64_t>(max<int64_t>(round_down(32768 / tokens, 4096), 4096), 16384);
  // Each tile begins with nothing prefetched, so a tile of short rows takes more of them.
  const int64_t cols = max<int64_t>(192, 768 * 1024 / max<int64_t>(shape.k, 1024));
  return {.geometry = {.name = name,
                       .max_rows = tokens,
                       .max_cols = cols,
                       .max_depth = depth,
                       .row_granule = tokens,
                       .col_granule = 12,
                       .step = Arithmetic::step,
                       .step_words = Arithmetic::step_words,
                       .transposed = true},
          .pack = Arithmetic::pack,
          .multiply = multiply_few_rows<Arithmetic>};
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
