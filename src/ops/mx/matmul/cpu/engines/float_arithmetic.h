// The exact arithmetic on vectors, for every loop. The float32 and bfloat16 engines share it. Each
// passes a `Words` class, which says what a 32-bit word holds through these members:
//
//   Decoder<format>                  how a step of weights becomes words
//   step_words                       how many words a step is
//   pack<Slots>(values, steps, to)   the same for activations, in the order of a decoder
//   add(a, b, sum)                   adds two vectors' products; a lone word is in every lane
//   decode_panels<format>            the weights of a backward product
//   PanelOrder<format>               the order of their columns
#pragma once

#include "ops/mx/matmul/cpu/loops/backward_panels.h"
#include "ops/mx/matmul/cpu/loops/blocked_loop.h"
#include "ops/mx/matmul/cpu/loops/few_rows_loop.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Three quarters of the registers hold a micro-kernel's sums.
inline constexpr int micro_rows = registers * 3 / 8;

/// Computes sums[r] += sum over w of left[r][w] * right[w]. Each right[w] is a pack, of which the
/// first `vectors` vectors are used. In a forward product `left` is the weights and `right` the
/// tokens. In a backward product it is the other way round.
template <class Words, int rows, int vectors, class Stride, class Prefetcher>
[[gnu::flatten, gnu::noinline]] void micro_kernel(const mx::Word* left, Stride left_stride,
                                                  const mx::Word* right, int64_t steps,
                                                  const SumLines& sums, Prefetcher& prefetcher) {
  F32 partial[rows][vectors] = {};
  for (int64_t first = 0; first < steps * Words::step_words; first += Words::step_words) {
    prefetcher.step();
#pragma GCC unroll 4
    for (int64_t i = 0; i < Words::step_words; ++i) {
      const int64_t word = first + i;
      F32 across[vectors];
      TILEWRIGHT_UNROLL
      for (int v = 0; v < vectors; ++v)
        across[v] = load_vector<F32>(right + (word * pack_size) + (v * lanes));
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        const mx::Word& own = left[(r * left_stride) + word];
        if constexpr (vectors == 1) {
          partial[r][0] = Words::add(own, across[0], partial[r][0]);
        } else {
          const F32 repeated = as<F32>(U32{} + own);
          TILEWRIGHT_UNROLL
          for (int v = 0; v < vectors; ++v)
            partial[r][v] = Words::add(repeated, across[v], partial[r][v]);
        }
      }
    }
  }
  const auto [first_sum, stride, adds] = sums;
  TILEWRIGHT_UNROLL
  for (int r = 0; r < rows; ++r) {
    TILEWRIGHT_UNROLL
    for (int v = 0; v < vectors; ++v) {
      float* at = first_sum + (r * stride) + (v * lanes);
      store_vector(at, adds ? load_vector<F32>(at) + partial[r][v] : partial[r][v]);
    }
  }
}

/// The `Arithmetic` that few_rows_loop.h and blocked_loop.h take.
template <class Words, MXFormat weights>
struct FloatArithmetic {
  using Decoder = typename Words::template Decoder<weights>;
  static constexpr MXFormat format = weights;
  static constexpr int64_t step = decode_step;
  static constexpr int64_t step_words = Words::step_words;
  static constexpr int64_t decoded_words = step_words;
  static constexpr int panel_rows = micro_rows;
  using Row = PanelRow<step, decoded_words>;

  static constexpr auto pack = Words::template pack<Decoder>;

  TILEWRIGHT_INLINE static auto decode(const std::uint8_t* codes, const std::uint8_t* scales) {
    return Decoder::decode(codes, scales);
  }

  TILEWRIGHT_INLINE static F32 add(const std::array<F32, Decoder::vectors>& decoded,
                                   const mx::Word* a, F32 sum) {
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Decoder::vectors; ++v)
      sum = Words::add(decoded[v], load_vector<F32>(a + (v * lanes)), sum);
    return sum;
  }

  TILEWRIGHT_INLINE static void decode_to(const std::uint8_t* codes, const std::uint8_t* scales,
                                          mx::Word* words) {
    const auto values = decode(codes, scales);
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Decoder::vectors; ++v) store_vector(words + (v * lanes), values[v]);
  }

  template <int vectors>
  static void multiply(const Row* panel, const mx::Word* a, int64_t steps, const SumLines& sums,
                       Lookahead& lookahead) {
    constexpr std::integral_constant<int64_t, std::extent_v<Row>> stride;
    micro_kernel<Words, panel_rows, vectors>(reinterpret_cast<const mx::Word*>(panel), stride, a,
                                             steps, sums, lookahead);
  }
};

/// Multiplies a tile whose weights are already decoded into panels, `depth` deep and `cols` wide in
/// all. Each panel stays in the cache while all the tokens pass.
template <class Words>
void multiply_panels(const mx::on_cpu::TileProduct& product, int64_t depth, int64_t cols) {
  struct {
    void step() {}
  } no_prefetch;
  const int64_t steps = ceil_div(depth, decode_step);
  const mx::Word* panel = product.decoded;
  for (int64_t col = 0; col < round_up(cols, decode_step); col += pack_size) {
    int64_t token = 0;
    const auto take_tokens = [&]<int rows>() {
      for (; token + rows <= product.tokens; token += rows) {
        const SumLines sums{product.sums + (token * product.sums_stride) + col, product.sums_stride,
                            product.adds};
        micro_kernel<Words, rows, 2>(product.activations + (token * product.panel_stride),
                                     product.panel_stride, panel, steps, sums, no_prefetch);
      }
    };
    take_tokens.template operator()<micro_rows>();
    take_tokens.template operator()<4>();
    take_tokens.template operator()<2>();
    take_tokens.template operator()<1>();
    panel += backward_panel_stride(steps * Words::step_words);
  }
}

template <class Words, MXFormat format>
mx::on_cpu::Engine backward_engine(const char* name, const mx::Shape& shape) {
  // With few tokens, reading the weights is the bottleneck, and memory delivers long pieces of a
  // few rows faster than short pieces of many.
  const bool few_tokens = shape.m <= 24;
  constexpr int64_t per_word = decode_step / Words::step_words;
  return {.geometry = {.name = name,
                       .max_rows = per_word == 1 ? 192 : 264,
                       .max_cols = few_tokens ? 1024 : 256,
                       .max_depth = (few_tokens ? 32 : 128) * per_word,
                       .row_granule = micro_rows,
                       .col_granule = decode_step,
                       .step = decode_step,
                       .step_words = Words::step_words,
                       .decoded_bytes = bytes_of<mx::Word> / per_word,
                       .packs_plain_bfloat16 = per_word == 2},
          .pack = Words::template pack<NaturalOrder>,
          .multiply = [](const mx::on_cpu::TileProduct& product) {
            const int64_t words = ceil_div(product.weights.rows, decode_step) * Words::step_words;
            Words::template decode_panels<format>(product.weights, words, product.decoded);
            multiply_panels<Words>(product, product.weights.rows, product.weights.length);
            if (product.is_last)
              restore_column_order<typename Words::template PanelOrder<format>>(product);
          }};
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
