// The exact engine of few_rows.h and blocked.h, on float32 or bfloat16 words.
#pragma once

#include "ops/mx/matmul/cpu/blocked.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// The bfloat16 that is an e2m1 element times its scale. It is exact, short of overflow.
constexpr std::uint16_t scaled_e2m1(int code, int scale) {
  if (scale == mx::nan_scale) return 0x7fc0;
  const int sign = (code & 8) << 12;
  const int magnitude = code & 7;
  if (magnitude == 0) return static_cast<std::uint16_t>(sign);
  const int exponent = scale + (magnitude / 2) - 1;
  const int significand = magnitude > 1 && magnitude % 2 == 1 ? 0xc0 : 0x80;
  const int bits =
      exponent > 0 ? ((exponent - 1) << 7) + significand : significand >> (1 - exponent);
  return static_cast<std::uint16_t>(sign | (bits < 0x7f80 ? bits : 0x7f80));
}

/// With a table for each scale, one lookup decodes and scales, and no scale is a special case.
template <class Table>
struct ScaledTables {
  Table by_scale[256] = {};

  constexpr ScaledTables() {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) by_scale[scale].set(code, scaled_e2m1(code, scale));
    }
  }
};

template <class Table>
inline constexpr ScaledTables<Table> e2m1_tables;

/// Adds a product to `sum`. A lone word stands for every lane.
struct FloatProducts {
  TILEWRIGHT_INLINE static F32 add(F32 a, F32 b, F32 sum) { return fma(a, b, sum); }
  TILEWRIGHT_INLINE static F32 add(const mx::Word& a, F32 b, F32 sum) {
    return fma(as<F32>(U32{} + a), b, sum);
  }
};

template <MXFormat weights>
struct Float32Words {
  static constexpr MXFormat format = weights;
  static constexpr int block_vectors = mx::block_size / lanes;
  using Block = std::array<F32, block_vectors>;
  using Products = FloatProducts;

  TILEWRIGHT_INLINE static Block decode(const std::uint8_t* codes, std::uint8_t scale) {
#ifdef TILEWRIGHT_HAS_LOOKUP
    if constexpr (format == MXFormat::e2m1) {
      return look_up(codes, e2m1_tables<NibbleTable>.by_scale[scale]);
    }
#endif
    Block block;
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < packs_per_block; ++i) {
      const std::uint8_t* pack = codes + (i * mx::data_bytes(format, pack_size));
      const Pack values = decode_pack<format, Order::any>(pack) * scale_value(scale);
      block[2 * i] = values.low;
      block[(2 * i) + 1] = values.high;
    }
    return block;
  }

  /// Which element of the block `decode` puts in a slot.
  static constexpr int element_in(int slot) {
    if (format != MXFormat::e2m1) return slot;
#ifdef TILEWRIGHT_HAS_LOOKUP
    return looked_up_nibble(slot);
#else
    return static_cast<int>((slot / pack_size * pack_size) + (slot % lanes * 2) +
                            (slot / lanes % 2));
#endif
  }
};

#ifdef TILEWRIGHT_HAS_BF16_DOT

struct PairProducts {
  TILEWRIGHT_INLINE static F32 add(F32 a, F32 b, F32 sum) {
    return dot_pairs(as<U32>(a), as<U32>(b), sum);
  }
  TILEWRIGHT_INLINE static F32 add(const mx::Word& a, F32 b, F32 sum) {
    return dot_pairs(a, as<U32>(b), sum);
  }
};

/// Twice the rate, for activations that are bfloat16 exactly, as MX values are. Each lane of an F32
/// here holds two of them.
template <MXFormat weights>
struct BFloat16Words {
  static constexpr MXFormat format = weights;
  static constexpr int block_vectors = 1;
  using Block = std::array<F32, block_vectors>;
  static_assert(pack_size == mx::block_size);
  using Products = PairProducts;

  TILEWRIGHT_INLINE static Block decode(const std::uint8_t* codes, std::uint8_t scale) {
    if constexpr (format == MXFormat::e2m1) {
      return {as<F32>(look_up_pairs(codes, e2m1_tables<PairTable>.by_scale[scale]))};
    } else {
      const Pack values = decode_pack<format>(codes) * scale_value(scale);
      return {as<F32>((as<U32>(values.low) >> 16) | (as<U32>(values.high) & 0xffff0000))};
    }
  }

  static constexpr int element_in(int slot) {
    return format == MXFormat::e2m1 ? looked_up_pair_nibble(slot) : (slot / 2) + (slot % 2 * lanes);
  }
};

#endif

/// Apart from the engine, so that all formats share it.
template <class Products, int step_words, int rows, int vectors, class Row>
[[gnu::flatten, gnu::noinline]] void multiply_panels(const Row* weights, const mx::Word* a,
                                                     int64_t steps, float* sums,
                                                     int64_t sums_stride, Lookahead& lookahead) {
  F32 partial[rows][vectors] = {};
  for (int64_t first = 0; first < steps * step_words; first += step_words) {
    lookahead.step();
#pragma GCC unroll 4
    for (int64_t word = first; word < first + step_words; ++word) {
      F32 tokens[vectors];
      TILEWRIGHT_UNROLL
      for (int v = 0; v < vectors; ++v) {
        tokens[v] = load_vector<F32>(a + (word * panel_tokens) + (v * lanes));
      }
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        if constexpr (vectors == 1) {
          partial[r][0] = Products::add(weights[r][word], tokens[0], partial[r][0]);
        } else {
          const F32 weight = as<F32>(U32{} + weights[r][word]);
          TILEWRIGHT_UNROLL
          for (int v = 0; v < vectors; ++v) {
            partial[r][v] = Products::add(weight, tokens[v], partial[r][v]);
          }
        }
      }
    }
  }
  TILEWRIGHT_UNROLL
  for (int r = 0; r < rows; ++r) {
    TILEWRIGHT_UNROLL
    for (int v = 0; v < vectors; ++v) {
      float* at = sums + (r * sums_stride) + (v * lanes);
      store_vector(at, load_vector<F32>(at) + partial[r][v]);
    }
  }
}

template <class Words>
struct FloatEngine {
  static constexpr MXFormat format = Words::format;
  static constexpr int64_t step = mx::block_size;
  static constexpr int64_t step_words = Words::block_vectors * lanes;
  static constexpr int panel_rows = registers * 3 / 8;  // three quarters of them hold sums
  using Row = PanelRow<step, step_words>;

  static void pack(const float* values, mx::Word* words, int64_t stride) {
    const auto bits = [&](int slot) { return as<mx::Word>(values[Words::element_in(slot)]); };
    TILEWRIGHT_UNROLL
    for (int word = 0; word < step_words; ++word) {
      if constexpr (step_words == step) {
        words[word * stride] = bits(word);
      } else {
        words[word * stride] = (bits(2 * word) >> 16) | (bits((2 * word) + 1) & 0xffff0000);
      }
    }
  }

  TILEWRIGHT_INLINE static auto decode(const std::uint8_t* codes, const std::uint8_t* scale) {
    return Words::decode(codes, *scale);
  }

  TILEWRIGHT_INLINE static F32 add(const typename Words::Block& weights, const mx::Word* a,
                                   F32 sum) {
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Words::block_vectors; ++v) {
      sum = Words::Products::add(weights[v], load_vector<F32>(a + (v * lanes)), sum);
    }
    return sum;
  }

  TILEWRIGHT_INLINE static void decode_to(const std::uint8_t* codes, const std::uint8_t* scale,
                                          mx::Word* words) {
    const typename Words::Block values = decode(codes, scale);
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Words::block_vectors; ++v) store_vector(words + (v * lanes), values[v]);
  }

  template <int vectors>
  static void multiply(const Row* weights, const mx::Word* a, int64_t steps, float* sums,
                       int64_t sums_stride, Lookahead& lookahead) {
    multiply_panels<typename Words::Products, step_words, panel_rows, vectors>(
        weights, a, steps, sums, sums_stride, lookahead);
  }
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
