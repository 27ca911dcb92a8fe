// mx_matmul for a few tokens: dot products along K, with weights that are decoded as they are used.
//
// An engine has a `format`, a `step` of elements, `decode(codes, scales)` for a step of weights,
// and `add(decoded, words, sum)` to multiply that with a token's `step_words`. For up to
// `shortcut_tokens`, it may have a `shortcut` over all the steps that does not always work.
#pragma once

#include "ops/mx/format/cpu/decode.h"
#include "ops/mx/matmul/cpu/matmul_kernels.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

template <class Engine, int tokens>
concept HasShortcut = (tokens <= Engine::shortcut_tokens);

/// What to prefetch for a row of weights: from `start` bytes after it on, `pace` bytes further for
/// each cache line that is read.
struct Fetch {
  int64_t start;
  int64_t pace;
  int64_t scales_start;
};

/// Multiplies `tokens` rows of a with every weight row, `rows` of those at a time.
template <class Engine, int tokens, int rows>
[[gnu::flatten]] void multiply_tokens(const mx::Weights& weights, const mx::Word* a,
                                      int64_t a_stride, float* sums, int64_t sums_stride,
                                      Fetch fetch) {
  constexpr int64_t step_bytes = mx::data_bytes(Engine::format, Engine::step);
  constexpr int64_t step_scales = Engine::step / mx::block_size;
  const int64_t whole_steps = weights.depth / Engine::step;
  bool by_shortcut = HasShortcut<Engine, tokens>;  // until it first fails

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

    int64_t ahead = fetch.start;
    for (int64_t at = 0; at <= weights.depth / mx::block_size; at += cache_line) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) prefetch(scales[r], fetch.scales_start + at);
    }
    F32 partial[rows][tokens] = {};
    const auto add_step = [&](int r, const auto& decoded, int64_t step) {
      TILEWRIGHT_UNROLL
      for (int t = 0; t < tokens; ++t) {
        partial[r][t] =
            Engine::add(decoded, a + (t * a_stride) + (step * Engine::step_words), partial[r][t]);
      }
    };
    if constexpr (HasShortcut<Engine, tokens>) {
      by_shortcut =
          by_shortcut && Engine::shortcut(codes, scales, whole_steps, a, a_stride, partial);
    }
    for (int64_t step = by_shortcut ? whole_steps : 0; step < whole_steps; ++step) {
      const int64_t at = step * step_bytes;
      if (at % cache_line == 0) {  // the hardware alone does not run far enough ahead
        TILEWRIGHT_UNROLL
        for (int r = 0; r < rows; ++r) prefetch(codes[r], ahead);
        ahead += fetch.pace;
      }
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        add_step(r, Engine::decode(codes[r] + at, scales[r] + (step * step_scales)), step);
      }
    }
    if (const int64_t rest = weights.depth % Engine::step; rest > 0) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        const PaddedWeights<Engine::format, Engine::step> last(
            codes[r] + (whole_steps * step_bytes), scales[r] + (whole_steps * step_scales), rest);
        add_step(r, Engine::decode(last.codes, last.scales), whole_steps);
      }
    }

    TILEWRIGHT_UNROLL
    for (int r = 0; r < rows; ++r) {
      const int64_t row = first + (r * spacing);
      if (row >= weights.rows) continue;
      const F32 totals = sum_lanes_of_each(std::to_array(partial[r]));
      float* own = sums + (row * sums_stride);
      constexpr int64_t bytes = tokens * bytes_of<float>;
      store_bytes(own, as<U8>(as<F32>(load_bytes(own, bytes)) + totals), bytes);
    }
  }
}

/// As many as leave registers for their sums, and for decoding.
template <class Engine, int tokens>
constexpr int rows_for() {
  if (tokens > 1 && HasShortcut<Engine, tokens>) return 3;
  return tokens <= 2 ? 4 : registers / 8;
}

template <class Engine>
void multiply_few_rows(const mx::Weights& weights, const mx::Word* a, int64_t a_stride,
                       int64_t tokens, float* sums, int64_t sums_stride) {
  // A row's totals must fit in one vector.
  constexpr int most = registers >= 32 && lanes >= 8 ? 6 : 4;
  constexpr auto by_tokens = []<int... less>(std::integer_sequence<int, less...>) {
    return std::array{multiply_tokens<Engine, less + 1, rows_for<Engine, less + 1>()>...};
  }(std::make_integer_sequence<int, most>{});
  if (tokens <= most) {
    return by_tokens[tokens - 1](weights, a, a_stride, sums, sums_stride,
                                 {1024, cache_line, weights.scale_stride});
  }

  // Each pass over a chunk fetches its part of the next, so that memory is never waited for.
  constexpr int64_t chunk_rows = 24;
  const Split passes(tokens, ceil_div(tokens, most));
  const int64_t part = ceil_div(mx::data_bytes(Engine::format, weights.depth), passes.workers);
  for (int64_t row = 0; row < weights.rows; row += chunk_rows) {
    mx::Weights chunk = weights;
    chunk.data += row * weights.data_stride;
    chunk.scale += row * weights.scale_stride;
    chunk.rows = min(chunk_rows, weights.rows - row);
    for (int64_t pass = 0; pass < passes.workers; ++pass) {
      const Range own = passes.share(pass);
      by_tokens[own.size() - 1](
          chunk, a + (own.begin * a_stride), a_stride, sums + (row * sums_stride) + own.begin,
          sums_stride,
          {(chunk_rows * weights.data_stride) + (pass * part), ceil_div(cache_line, passes.workers),
           chunk_rows * weights.scale_stride});
    }
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
