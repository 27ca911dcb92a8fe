// Products of e2m1 weights and activations that are rounded to bytes, for both forward loops.
//
// Twice an e2m1 value is a whole number up to 12. Each block's products are summed as integers and
// only then scaled, so no weight loses a bit, however far apart the scales lie. x86 multiplies an
// unsigned byte by a signed one, so we add an offset to the weights. To cancel it, each sum begins
// at a *start*, which is minus the offset times the sum of its activations.
#pragma once

#include <tuple>

#include "ops/mx/matmul/cpu/loops/blocked_loop.h"
#include "ops/mx/matmul/cpu/loops/few_rows_loop.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int weight_unit = 2;
inline constexpr std::uint8_t weight_offset = 12;

/// Here a step is as many codes as fill a vector, so each 32-bit lane has eight consecutive
/// elements.
inline constexpr int64_t byte_step = 2 * vector_bytes;

struct StepBytes {
  U8 even;
  U8 odd;
};

/// A step of either operand. Each lane of `scales` belongs to the same lane of the bytes.
struct ScaledBytes {
  StepBytes bytes;
  F32 scales;
};

TILEWRIGHT_INLINE ByteSums dot_steps(const StepBytes& weights, const StepBytes& a, ByteSums sums) {
  return dot_bytes(weights.odd, a.odd, dot_bytes(weights.even, a.even, sums));
}

/// Stops GCC from regrouping a chain of integer additions, which would need more registers than the
/// CPU has. Instruction sets that multiply and add bytes in one instruction have no such chain.
TILEWRIGHT_INLINE void keep_in_register([[maybe_unused]] ByteSums& sums) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<ByteSums, U16>) asm("" : "+v"(sums));
#endif
}

/// Decodes the scale byte at the top of each lane.
template <mx::ScaleType type>
TILEWRIGHT_INLINE F32 scales_from_top_bytes(U32 bytes) {
  if constexpr (type == mx::ScaleType::e8m0) {
    // The shift alone would turn byte 255 into Inf and byte 0 into zero. The fma makes the first a
    // NaN, and the max makes the second 2^-127.
    const F32 powers = as<F32>(bytes >> 1);
    return as<F32>(max(as<U32>(fma(powers, F32{}, powers)), U32{} + (1 << 22)));
  } else {
    static_assert(type == mx::ScaleType::e4m3, "this scale type needs a decoder");
    // Moved into a float32's fields, the byte reads as its value times 2^-120, even if subnormal.
    const U32 fields = as<U32>(as<I32>(bytes) >> 4) & 0x87f00000;
    return as<F32>(fields | as<U32>(bytes + bytes == 0xfe000000)) * 0x1p120F;
  }
}

/// What both loops share. A packed step of activations is a `ScaledBytes`, followed by a vector of
/// starts.
template <MXFormat weights>
struct ByteArithmetic {
  static constexpr MXFormat format = weights;
  static constexpr int64_t step = byte_step;
  static constexpr int64_t step_words = 4 * lanes;
  static constexpr int64_t block = mx::describe(format).block;
  static constexpr int blocks = step / block;
  static constexpr int block_lanes = lanes / blocks;

  static constexpr int64_t odd_word = lanes;
  static constexpr int64_t scale_word = 2 * lanes;
  static constexpr int64_t start_word = 3 * lanes;

  TILEWRIGHT_INLINE static ScaledBytes decode(const std::uint8_t* codes,
                                              const std::uint8_t* scales) {
    constexpr U8 table = []<unsigned... i>(std::integer_sequence<unsigned, i...>) {
      return U8{static_cast<std::uint8_t>(weight_offset +
                                          (weight_unit * value_of(formats::e2m1, i % 16)))...};
    }(std::make_integer_sequence<unsigned, vector_bytes>{});
    constexpr U32 own_on_top = []<unsigned... lane>(std::integer_sequence<unsigned, lane...>) {
      return U32{((lane / block_lanes << 24) | 0x808080)...};
    }(std::make_integer_sequence<unsigned, lanes>{});
    using Scales =
        std::tuple_element_t<std::countr_zero(unsigned{blocks}),
                             std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>>;

    const auto pairs = load_vector<U8>(codes);
    const auto repeated = Vector<Scales, vector_bytes / blocks>{} + load_vector<Scales>(scales);
    return {
        {shuffle_bytes(table, pairs & 15), shuffle_bytes(table, as<U8>(as<U32>(pairs) >> 4) & 15)},
        scales_from_top_bytes<mx::describe(format).scale>(
            as<U32>(shuffle_bytes(as<U8>(repeated), as<U8>(own_on_top))))};
  }

  /// Rounds each block to signed bytes that share a scale, which is NaN if a value is not finite.
  TILEWRIGHT_INLINE static ScaledBytes round(const float* values) {
    I32 rounded[step / lanes];
    float scales[lanes];
    TILEWRIGHT_UNROLL
    for (int64_t first = 0; first < step; first += block) {
      I32 tops = as<I32>(splat(0x1p-118F));  // This lower bound keeps the scale a normal number.
      for (int64_t at = first; at < first + block; at += lanes)
        tops = max(tops, load_vector<I32>(values + at) & INT32_MAX);
      const auto top = as<float>(across_lanes(tops, [](I32 a, I32 b) { return max(a, b); })[0]);
      for (int64_t at = first; at < first + block; at += lanes) {
        rounded[at / lanes] =
            as<I32>(fma(load_vector<F32>(values + at), splat(127 / top), splat(0x1.8p23F))) & 255;
      }
      for (int lane = 0; lane < block_lanes; ++lane)
        scales[(first / 8) + lane] = (top / (127 * weight_unit)) + (top * 0);
    }
    // After one narrowing, each lane holds an even element and the odd one after it.
    const auto bytes_at = [&](int shift) {
      const auto part = [&](int i) {
        return (as<I32>(narrow(rounded[2 * i], rounded[(2 * i) + 1])) >> shift) & 255;
      };
      return narrow(narrow(part(0), part(1)), narrow(part(2), part(3)));
    };
    return {{bytes_at(0), bytes_at(16)}, load_vector<F32>(scales)};
  }

  /// Rounds and packs one row of activations. The integer sums will run over `summed_lanes` lanes,
  /// so each group of that many lanes gets one start.
  template <int summed_lanes>
  [[gnu::flatten]] static void pack_steps(const float* values, int64_t steps, mx::Word* words) {
    for (int64_t i = 0; i < steps; ++i, values += step, words += step_words) {
      const ScaledBytes a = round(values);
      U32 added =
          as<U32>(dot_steps({U8{} + weight_offset, U8{} + weight_offset}, a.bytes, ByteSums{}));
      if constexpr (summed_lanes > 1) {
        added = across_lanes<summed_lanes / 2>(
            added, [](U32 x, U32 y) { return as<U32>(as<ByteSums>(x) + as<ByteSums>(y)); });
      }
      store_vector(words, a);
      store_vector(words + start_word, -as<ByteSums>(added));
    }
  }
};

template <MXFormat weights>
struct FewRowsByteArithmetic : ByteArithmetic<weights> {
  using Base = ByteArithmetic<weights>;
  static constexpr auto pack = Base::template pack_steps<1>;

  TILEWRIGHT_INLINE static F32 add(const ScaledBytes& decoded, const mx::Word* a, F32 sum) {
    const ByteSums dots =
        dot_steps(decoded.bytes, {load_vector<U8>(a), load_vector<U8>(a + Base::odd_word)},
                  load_vector<ByteSums>(a + Base::start_word));
    return fma(
        __builtin_convertvector(widen_sums(dots), F32) * load_vector<F32>(a + Base::scale_word),
        decoded.scales, sum);
  }
};

/// In the blocked loop each lane belongs to one token, so its integer sums run over a whole block.
/// A 16-bit sum covers half of a block, and cannot overflow, since it reaches at most 16 * 12 *
/// 127.
template <MXFormat weights>
struct BlockedByteArithmetic : ByteArithmetic<weights> {
  using Base = ByteArithmetic<weights>;
  static constexpr auto pack = Base::template pack_steps<Base::block_lanes>;
  static constexpr int64_t decoded_words = 3 * lanes;
  static constexpr int panel_rows = registers >= 32 ? 12 : 4;
  using Row = PanelRow<byte_step, decoded_words>;

  TILEWRIGHT_INLINE static void decode_to(const std::uint8_t* codes, const std::uint8_t* scales,
                                          mx::Word* words) {
    const ScaledBytes decoded = Base::decode(codes, scales);
    store_vector(words, decoded.bytes.even);
    store_vector(words + Base::odd_word, decoded.bytes.odd);
    store_vector(words + Base::scale_word, decoded.scales);
  }

  template <int vectors>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Row* panel, const mx::Word* a,
                                                       int64_t steps, const SumLines& sums,
                                                       Lookahead& lookahead) {
    F32 totals[panel_rows][vectors];
    const auto for_each_total = [&](auto visit) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < panel_rows; ++r) {
        TILEWRIGHT_UNROLL
        for (int v = 0; v < vectors; ++v) visit(r, v);
      }
    };
    const auto sum_at = [&](int r, int v) { return sums.first + (r * sums.stride) + (v * lanes); };
    for_each_total(
        [&](int r, int v) { totals[r][v] = sums.adds ? load_vector<F32>(sum_at(r, v)) : F32{}; });
    for (int64_t i = 0; i < steps; ++i) {
      lookahead.step();
#pragma GCC unroll 1
      for (int64_t lane = 0; lane < lanes; lane += Base::block_lanes) {
        const mx::Word* tokens = a + (((i * Base::step_words) + lane) * panel_tokens);
        const auto tokens_at = [&](int64_t word, int v) {
          return load_vector<U32>(tokens + (word * panel_tokens) + (v * lanes));
        };
        const auto weight_at = [&](int r, int64_t word) {
          return U32{} + panel[r][(i * decoded_words) + lane + word];
        };

        ByteSums dots[panel_rows][vectors];
        for_each_total(
            [&](int r, int v) { dots[r][v] = as<ByteSums>(tokens_at(Base::start_word, v)); });
        TILEWRIGHT_UNROLL
        for (int turn = 0; turn < 2 * Base::block_lanes; ++turn) {
          const int64_t word = (turn / 2) + (turn % 2 * Base::odd_word);
          for_each_total([&](int r, int v) {
            dots[r][v] =
                dot_bytes(as<U8>(weight_at(r, word)), as<U8>(tokens_at(word, v)), dots[r][v]);
            keep_in_register(dots[r][v]);
          });
        }
        for_each_total([&](int r, int v) {
          const F32 scaled = __builtin_convertvector(widen_sums(dots[r][v]), F32) *
                             as<F32>(tokens_at(Base::scale_word, v));
          totals[r][v] = fma(scaled, as<F32>(weight_at(r, Base::scale_word)), totals[r][v]);
        });
      }
    }
    for_each_total([&](int r, int v) { store_vector(sum_at(r, v), totals[r][v]); });
  }
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
