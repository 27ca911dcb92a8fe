// Decodes the weights of a backward product, whose sums run across the stored rows.
//
// A panel holds `pack_size` columns over the tile's whole depth, as [word][column]. A word is one
// row's float32, or the bfloat16 values of two neighbouring rows.
#pragma once

#include "ops/mx/format/cpu/step_decoders.h"
#include "ops/mx/matmul/cpu/engine.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// The order that shuffles nothing. Backward panels keep the depth in its stored order, so the
/// activations need no shuffling.
struct NaturalOrder {
  static constexpr int element_in(int slot) { return slot; }
};

/// Words from one panel to the next. The spare cache line keeps them in different cache sets.
constexpr int64_t backward_panel_stride(int64_t words) { return (words * pack_size) + 16; }

/// Prefetches a row further down, since a tile's pieces of the rows are too short for the hardware
/// prefetcher.
template <MXFormat format>
TILEWRIGHT_INLINE void prefetch_later_row(const mx::on_cpu::StoredMatrix& weights, int64_t row) {
  constexpr int64_t rows_ahead = 16;
  prefetch(weights.scale, (row + rows_ahead) * weights.scale_stride);
  for (int64_t at = 0; at <= mx::data_bytes(format, weights.length); at += cache_line) {
    prefetch(weights.data, ((row + rows_ahead) * weights.data_stride) + at);
  }
}

/// Decodes float32 panels of `words` rows, with zeros past the weights' last row. The columns of
/// each step stay in the decoder's order, since reordering the sums afterwards is far less work.
template <MXFormat format>
[[gnu::flatten]] void decode_float32_panels(const mx::on_cpu::StoredMatrix& given, int64_t words,
                                            mx::Word* panels) {
  using Decoder = Float32Decoder<format>;
  // A local copy can stay in registers, since the stores below cannot alias it.
  const mx::on_cpu::StoredMatrix weights = given;
  const int64_t stride = backward_panel_stride(words);
  const auto store_step = [&](int64_t row, int64_t step,
                              const std::array<F32, Decoder::vectors>& values) {
    mx::Word* first = panels + (step * (Decoder::vectors / 2) * stride) + (row * pack_size);
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Decoder::vectors; ++v)
      store_vector(first + (v / 2 * stride) + (v % 2 * lanes), values[v]);
  };
  for (int64_t row = 0; row < weights.rows; ++row) {
    prefetch_later_row<format>(weights, row);
    for_each_step<format>(weights.data + (row * weights.data_stride),
                          weights.scale + (row * weights.scale_stride), weights.length,
                          [&](int64_t step, const std::uint8_t* codes, const std::uint8_t* scales) {
                            store_step(row, step, Decoder::decode(codes, scales));
                          });
  }
  for (int64_t row = weights.rows; row < words; ++row) {
    for (int64_t step = 0; step * decode_step < weights.length; ++step) store_step(row, step, {});
  }
}

/// Puts the columns of the sums in their natural order, after the panels left them in the order of
/// `Slots`.
template <class Slots>
void restore_column_order(const mx::on_cpu::TileProduct& product) {
  for (int64_t token = 0; token < product.tokens; ++token) {
    for (int64_t col = 0; col < product.weights.length; col += decode_step) {
      float* sums = product.sums + (token * product.sums_stride) + col;
      float by_slot[decode_step];
      __builtin_memcpy(by_slot, sums, sizeof by_slot);
      TILEWRIGHT_UNROLL
      for (int slot = 0; slot < decode_step; ++slot) sums[Slots::element_in(slot)] = by_slot[slot];
    }
  }
}

#ifdef TILEWRIGHT_HAS_BF16_DOT

/// Where a decoder leaves an element of the step.
template <class Decoder, int element>
inline constexpr int slot_of = [] {
  int slot = 0;
  while (Decoder::element_in(slot) != element) ++slot;
  return slot;
}();

/// Interleaves two decoded steps: lane i gets element `first` + i of both.
template <class Decoder, int first>
TILEWRIGHT_INLINE U16 pair_up(U16 upper, U16 lower) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return __builtin_shufflevector(upper, lower,
                                   (slot_of<Decoder, first + (i / 2)> + (i % 2 * pack_size))...);
  }(std::make_integer_sequence<int, pack_size>{});
}

/// Decodes bfloat16 panels of `words` pairs of rows, with zeros past the weights' last row.
template <MXFormat format>
[[gnu::flatten]] void decode_bfloat16_panels(const mx::on_cpu::StoredMatrix& given, int64_t words,
                                             mx::Word* panels) {
  using Decoder = BFloat16Decoder<format>;
  // A local copy can stay in registers, since the stores below cannot alias it.
  const mx::on_cpu::StoredMatrix weights = given;
  const int64_t stride = backward_panel_stride(words);
  const int64_t steps = ceil_div(weights.length, decode_step);
  for (int64_t word = 0; word < words; ++word) {
    // The upper row is parked where the pairs will go, until the lower row has been decoded.
    mx::Word* pairs = panels + (word * pack_size);
    const auto decode_row = [&](int64_t row, auto use) {
      if (row >= weights.rows) {
        for (int64_t step = 0; step < steps; ++step) use(pairs + (step * stride), U16{});
        return;
      }
      prefetch_later_row<format>(weights, row);
      for_each_step<format>(
          weights.data + (row * weights.data_stride), weights.scale + (row * weights.scale_stride),
          weights.length, [&](int64_t step, const std::uint8_t* codes, const std::uint8_t* scales) {
            use(pairs + (step * stride), as<U16>(Decoder::decode(codes, scales)[0]));
          });
    };
    decode_row(2 * word, [](mx::Word* to, U16 upper) { store_vector(to, upper); });
    decode_row((2 * word) + 1, [](mx::Word* to, U16 lower) {
      const auto upper = load_vector<U16>(to);
      store_vector(to, pair_up<Decoder, 0>(upper, lower));
      store_vector(to + lanes, pair_up<Decoder, lanes>(upper, lower));
    });
  }
}

#endif

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
