// Decodes the weights of a forward product into the panels of a backward one, whose vectors run
// along the columns of the result. It needs TILEWRIGHT_HAS_BF16_DOT.
//
// The blocked loop transposes the activations and the sums, and this transposes the weights
// instead. That is less work once the tokens are many, and lets bfloat16 activations be read where
// they lie.
#pragma once

#include "cpu/simd/transpose.h"
#include "ops/mx/matmul/cpu/loops/backward_panels.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int64_t transposed_depth = 512;

/// Decodes a step, with its elements in their stored order.
template <MXFormat format>
TILEWRIGHT_INLINE U32 decode_in_order(const std::uint8_t* codes, const std::uint8_t* scales) {
  using Decoder = BFloat16Decoder<format>;
  const U16 by_slot = as<U16>(Decoder::decode(codes, scales)[0]);
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return as<U32>(__builtin_shufflevector(by_slot, by_slot, slot_of<Decoder, i>...));
  }(std::make_integer_sequence<int, pack_size>{});
}

/// If the weights end inside a panel, their last row is repeated, and the extra sums are ignored.
template <MXFormat format>
[[gnu::flatten]] void decode_transposed_panels(const mx::on_cpu::StoredMatrix& given,
                                               mx::Word* panels) {
  // A local copy can stay in registers, since the stores below cannot alias it.
  const mx::on_cpu::StoredMatrix weights = given;
  const int64_t steps = ceil_div(weights.length, decode_step);
  const int64_t stride = backward_panel_stride(steps * lanes);
  U32 by_row[lanes][(transposed_depth / decode_step) + 1];  // The spare one spreads the cache sets.
  for (int64_t first = 0; first < round_up(weights.rows, pack_size); first += lanes) {
    for (int64_t i = 0; i < lanes; ++i) {
      const int64_t row = min(first + i, weights.rows - 1);
      prefetch_later_row<format>(weights, row);
      for_each_step<format>(
          weights.data + (row * weights.data_stride), weights.scale + (row * weights.scale_stride),
          weights.length, [&](int64_t step, const std::uint8_t* codes, const std::uint8_t* scales) {
            by_row[i][step] = decode_in_order<format>(codes, scales);
          });
    }
    mx::Word* to = panels + (first / pack_size * stride) + (first % pack_size);
    for (int64_t step = 0; step < steps; ++step, to += lanes * pack_size) {
      U32 square[lanes];
      TILEWRIGHT_UNROLL
      for (int i = 0; i < lanes; ++i) square[i] = by_row[i][step];
      transpose_square(square);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < lanes; ++i) store_vector(to + (i * pack_size), square[i]);
    }
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
