// The fastest ways to decode a step of weights, which may leave its elements in any order. Only
// kernels that are compiled for an instruction set may include this.
//
// A 4-bit step is decoded by a lookup in a table that already holds its scale, or in two tables for
// NVFP4, whose step has two blocks. SSE2 has no lookup instruction, and computes the bits instead.
//
// A decoder has two functions. `decode(codes, scales)` returns `vectors` vectors, and
// `element_in(slot)` says which element of the step lands at each position in them. Products pack
// the activations in the same order.
#pragma once

#include "ops/mx/format/cpu/decode.h"

#ifdef TILEWRIGHT_HAS_BF16_DOT
#include "ops/mx/format/cpu/fp8_as_bfloat16.h"
#endif

namespace TILEWRIGHT_SIMD_NAMESPACE {

template <MXFormat format>
inline constexpr int blocks_per_step = mx::block_count(format, decode_step);

/// The table of each block of a step.
template <MXFormat format, class Table>
TILEWRIGHT_INLINE auto tables_of(const std::uint8_t* scales) {
  return [&]<int... block>(std::integer_sequence<int, block...>) {
    return std::array{&scaled_tables<format, Table>[scales[block]]...};
  }(std::make_integer_sequence<int, blocks_per_step<format>>{});
}

template <MXFormat weights>
struct Float32Decoder {
  static constexpr MXFormat format = weights;
  static constexpr int vectors = decode_step / lanes;
  static constexpr bool has_nibbles = mx::describe(format).bits() == 4;

  TILEWRIGHT_INLINE static std::array<F32, vectors> decode(const std::uint8_t* codes,
                                                           const std::uint8_t* scales) {
#ifdef TILEWRIGHT_HAS_LOOKUP
    if constexpr (has_nibbles) {
      return look_up(codes, tables_of<format, NibbleTable>(scales));
    } else
#endif
    {
      std::array<F32, vectors> step;
      TILEWRIGHT_UNROLL
      for (std::size_t i = 0; i < vectors / 2; ++i) {
        const Pack values =
            decode_pack<format, Order::any>(codes, scales, static_cast<int64_t>(i) * pack_size);
        step[2 * i] = values.low;
        step[(2 * i) + 1] = values.high;
      }
      return step;
    }
  }

  static constexpr int element_in(int slot) {
    if (!has_nibbles) return slot;
#ifdef TILEWRIGHT_HAS_LOOKUP
    return looked_up_nibble(slot, blocks_per_step<format>);
#else
    return static_cast<int>((slot / pack_size * pack_size) + (slot % lanes * 2) +
                            (slot / lanes % 2));
#endif
  }
};

#ifdef TILEWRIGHT_HAS_BF16_DOT

/// A step fills one vector, in which each lane holds two bfloat16 values.
template <MXFormat weights>
struct BFloat16Decoder {
  static constexpr MXFormat format = weights;
  static constexpr int vectors = 1;
  static constexpr bool has_nibbles = mx::describe(format).bits() == 4;
  static_assert(pack_size == decode_step);

  TILEWRIGHT_INLINE static std::array<F32, vectors> decode(const std::uint8_t* codes,
                                                           const std::uint8_t* scales) {
    if constexpr (has_nibbles) {
      return {as<F32>(look_up_pairs(codes, tables_of<format, PairTable>(scales)))};
    } else {
      return {as<F32>(Fp8AsBFloat16<format>::decode(codes, scales))};
    }
  }

  static constexpr int element_in(int slot) {
    return has_nibbles ? looked_up_pair_nibble(slot) : slot;
  }
};

#endif

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
