// mx_matmul for a few tokens: dot products along K, with weights that are decoded as they are used.
//
// An engine has a `format`, a `step` of elements, `decode(codes, scales)` for a step of weights,
// and `add(decoded, words, sum)` to multiply that with a token's `step_words`. For up to
// `shortcut_tokens`, it may have a `shortcut` over all the steps that does not always work.
#pragma once

#include "ops/mx/cpu/decode.h"
#include "ops/mx/cpu/matmul_kernels.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

template <class Engine, int tokens>
concept HasShortcut = (tokens <= Engine::shortcut_tokens);

/// Multiplies `tokens` rows of a with every weight row, `rows` of those at a time.
template <class Engine, int tokens, int rows>
[[gnu::flatten]] void multiply_tokens(const mx::Weights& weights, const mx::Word* a,
                                      int64_t a_stride, float* sums, int64_t sums_stride) {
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
        for (int r = 0; r < rows; ++r) prefetch<Cache::l1>(codes[r], at + 512);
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
      TILEWRIGHT_UNROLL
      for (int t = 0; t < tokens; ++t) sums[(row * sums_stride) + t] += sum_lanes(partial[r][t]);
    }
  }
}

template <class Engine>
void multiply_few_rows(const mx::Weights& weights, const mx::Word* a, int64_t a_stride,
                       int64_t tokens, float* sums, int64_t sums_stride) {
  constexpr int rows = registers / 8;  // so that half the registers hold sums
  constexpr std::array by_tokens{
      multiply_tokens<Engine, 1, 4>,       multiply_tokens < Engine,        2,
      HasShortcut<Engine, 2> ? 3 : 4 >,    multiply_tokens < Engine,        3,
      HasShortcut<Engine, 3> ? 3 : rows >, multiply_tokens<Engine, 4, rows>};
  for (int64_t token = 0; token < tokens; token += 4) {
    by_tokens[min<int64_t>(tokens - token, 4) - 1](weights, a + (token * a_stride), a_stride,
                                                   sums + token, sums_stride);
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
