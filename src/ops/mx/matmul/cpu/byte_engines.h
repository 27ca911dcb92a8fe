// The engines of `Precision::fast`, which multiply e2m1 weights and activations as bytes.
//
// An e2m1 value times 8 is a whole number up to 48. x86 multiplies an unsigned byte with a signed
// one, so weights get an offset, and each sum starts at minus what that offset will add.
#pragma once

#include "ops/mx/matmul/cpu/blocked.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int weight_unit = 8;
inline constexpr std::uint8_t weight_offset = 64;

/// The elements whose codes fill a vector.
inline constexpr int64_t run_size = 2 * vector_bytes;
inline constexpr int run_blocks = run_size / mx::block_size;

struct RunBytes {
  U8 even;
  U8 odd;
};

/// A block's *drop* is how many powers of two its scale lies below the one that the bytes count in.
struct alignas(16) WeightBytes {
  static constexpr int exact_drop = 2;
  static constexpr int vanishing_drop = 7;
  std::uint8_t by_drop[vanishing_drop + 1][16] = {};

  constexpr WeightBytes() {
    constexpr int magnitudes[] = {0, 4, 8, 12, 16, 24, 32, 48};
    for (int drop = 0; drop <= vanishing_drop; ++drop) {
      for (int code = 0; code < 8; ++code) {
        const int rounded = ((2 * magnitudes[code] >> drop) + 1) / 2;
        by_drop[drop][code] = static_cast<std::uint8_t>(weight_offset + rounded);
        by_drop[drop][code + 8] = static_cast<std::uint8_t>(weight_offset - rounded);
      }
    }
  }
};

inline constexpr WeightBytes weight_bytes;

/// The tables of some blocks, side by side.
template <int count, class Drop>
TILEWRIGHT_INLINE auto tables_for(Drop drop_of, int first) {
  if constexpr (count == 1) {
    return load_vector<Vector<std::uint8_t, 16>>(weight_bytes.by_drop[drop_of(first)]);
  } else {
    return lanes_of<0, 16 * count>(tables_for<count / 2>(drop_of, first),
                                   tables_for<count / 2>(drop_of, first + (count / 2)));
  }
}

template <class Drop>
TILEWRIGHT_INLINE RunBytes decode_run(const std::uint8_t* codes, Drop drop_of_block) {
  const U8 tables = tables_for<run_blocks>(drop_of_block, 0);
  const auto pairs = load_vector<U8>(codes);
  return {shuffle_bytes(tables, pairs & 15),
          shuffle_bytes(tables, as<U8>(as<U32>(pairs) >> 4) & 15)};
}

TILEWRIGHT_INLINE bool is_zero_block(const std::uint8_t* codes) {
  const auto halves = load_vector<Vector<std::uint64_t, 2>>(codes);
  return ((halves[0] | halves[1]) & 0x7777777777777777) == 0;
}

/// Rounds activations to signed bytes that share a scale. Returns that scale over `weight_unit`, or
/// NaN if a value is not finite.
template <int64_t count>
TILEWRIGHT_INLINE float round_to_bytes(const float* values, std::int16_t* bytes) {
  I32 tops = as<I32>(splat(0x1p-120F));  // so that the inverse is finite
  for (int64_t at = 0; at < count; at += lanes) {
    tops = max(tops, load_vector<I32>(values + at) & INT32_MAX);
  }
  const auto top = as<float>(across_lanes(tops, [](I32 a, I32 b) { return max(a, b); })[0]);
  const F32 inverse = splat(127 / top);
  const auto rounded = [&](int64_t at) {
    return as<I32>(fma(load_vector<F32>(values + at), inverse, splat(0x1.8p23F))) & 255;
  };
  for (int64_t at = 0; at < count; at += pack_size) {
    store_vector(bytes + at, narrow(rounded(at), rounded(at + lanes)));
  }
  return (top / (127 * weight_unit)) + (top * 0);
}

/// Puts a run of rounded activations in the order in which weights decode.
TILEWRIGHT_INLINE RunBytes split_run(const std::int16_t* bytes) {
  const auto part = [&](int shift, int64_t first) {
    const auto select = [&](int64_t at) { return (load_vector<I32>(bytes + at) >> shift) & 255; };
    return narrow(select(first), select(first + pack_size));
  };
  return {narrow(part(0, 0), part(0, vector_bytes)), narrow(part(16, 0), part(16, vector_bytes))};
}

TILEWRIGHT_INLINE I32 dot_runs(const RunBytes& weights, const RunBytes& a, I32 sum) {
  return dot_bytes(weights.odd, a.odd, dot_bytes(weights.even, a.even, sum));
}

TILEWRIGHT_INLINE I32 offset_times(const RunBytes& a) {
  return dot_runs({U8{} + weight_offset, U8{} + weight_offset}, a, I32{});
}

/// Of scale bytes in the top of their lanes.
template <class Floats, class Bits>
TILEWRIGHT_INLINE Floats powers_of_two(Bits scales) {
  const auto powers = as<Floats>(scales >> 1);
  if constexpr (std::is_same_v<Floats, float>) {
    return powers + (powers * 0);  // byte 255 is NaN, not Inf
  } else {
    return fma(powers, F32{}, powers);
  }
}

/// A lane's sum stays within a block, so both operands keep a scale for each block.
struct FewRowsByteEngine {
  static constexpr MXFormat format = MXFormat::e2m1;
  static constexpr int64_t step = run_size;
  static constexpr int64_t step_words = 4 * lanes;  // even, odd, the sums' start, scales

  struct Decoded {
    RunBytes bytes;
    F32 scales;
  };

  static void pack(const float* values, mx::Word* words, int64_t /*stride*/) {
    std::int16_t bytes[step];
    for (int64_t block = 0; block < run_blocks; ++block) {
      const int64_t at = block * mx::block_size;
      const float scale = round_to_bytes<mx::block_size>(values + at, bytes + at);
      store_vector(words + (3 * lanes) + (4 * block), scale - Vector<float, 4>{});
    }
    const RunBytes run = split_run(bytes);
    store_vector(words, run.even);
    store_vector(words + lanes, run.odd);
    store_vector(words + (2 * lanes), -offset_times(run));
  }

  TILEWRIGHT_INLINE static Decoded decode(const std::uint8_t* codes, const std::uint8_t* scales) {
    using Scales =
        std::conditional_t<run_blocks == 4, std::uint32_t,
                           std::conditional_t<run_blocks == 2, std::uint16_t, std::uint8_t>>;
    const auto repeated =
        Vector<Scales, vector_bytes / bytes_of<Scales>>{} + load_vector<Scales>(scales);
    const U32 own_on_top = []<unsigned... lane>(std::integer_sequence<unsigned, lane...>) {
      return U32{((lane / 4 << 24) | 0x808080)...};
    }(std::make_integer_sequence<unsigned, lanes>{});
    return {decode_run(codes, [](int) { return 0; }),
            powers_of_two<F32>(as<U32>(shuffle_bytes(as<U8>(repeated), as<U8>(own_on_top))))};
  }

  TILEWRIGHT_INLINE static F32 add(const Decoded& weights, const mx::Word* a, F32 sum) {
    const I32 dots = dot_runs(weights.bytes, {load_vector<U8>(a), load_vector<U8>(a + lanes)},
                              load_vector<I32>(a + (2 * lanes)));
    return fma(__builtin_convertvector(dots, F32) * load_vector<F32>(a + (3 * lanes)),
               weights.scales, sum);
  }
};

/// Four blocks of either operand share one scale. With one for each block, scaling the sums would
/// take over a quarter of the instructions.
struct BlockedByteEngine {
  static constexpr MXFormat format = MXFormat::e2m1;
  static constexpr int64_t step = 128;
  static constexpr int64_t scale_word = step / 4;
  static constexpr int64_t start_word = scale_word + 1;  ///< Weights leave it unused.
  static constexpr int64_t step_words = start_word + 1;
  static constexpr int panel_rows = registers >= 32 ? 12 : 4;  // dot_bytes may need registers
  using Row = PanelRow<step, step_words>;

  static void pack(const float* values, mx::Word* words, int64_t stride) {
    std::int16_t bytes[step];
    words[scale_word * stride] = as<mx::Word>(round_to_bytes<step>(values, bytes));
    I32 offsets{};
    for (int64_t at = 0; at < step; at += run_size) {
      const RunBytes run = split_run(bytes + at);
      offsets += offset_times(run);
      TILEWRIGHT_UNROLL
      for (int64_t lane = 0; lane < lanes; ++lane) {
        words[((at / 4) + lane) * stride] = as<U32>(run.even)[lane];
        words[((at / 4) + lanes + lane) * stride] = as<U32>(run.odd)[lane];
      }
    }
    words[start_word * stride] =
        as<mx::Word>(-across_lanes(offsets, [](I32 a, I32 b) { return a + b; })[0]);
  }

  TILEWRIGHT_INLINE static void decode_to(const std::uint8_t* codes, const std::uint8_t* scales,
                                          mx::Word* words) {
    int own[] = {scales[0], scales[1], scales[2], scales[3]};
    const auto largest = [&] { return max(max(own[0], own[1]), max(own[2], own[3])); };
    if (largest() - min(min(own[0], own[1]), min(own[2], own[3])) > WeightBytes::exact_drop)
        [[unlikely]] {
      // Some quantisers give a block of zeros the scale 1, which must not round its neighbours.
      TILEWRIGHT_UNROLL
      for (int64_t block = 0; block < 4; ++block) {
        if (own[block] != mx::nan_scale && is_zero_block(codes + (16 * block))) own[block] = 0;
      }
    }
    const int top = largest();
    TILEWRIGHT_UNROLL
    for (int64_t at = 0; at < step; at += run_size) {
      const RunBytes run = decode_run(codes + (at / 2), [&](int block) {
        return min(top - own[(at / mx::block_size) + block], WeightBytes::vanishing_drop);
      });
      store_vector(words + (at / 4), run.even);
      store_vector(words + (at / 4) + lanes, run.odd);
    }
    words[scale_word] = as<mx::Word>(powers_of_two<float>(static_cast<std::uint32_t>(top) << 24));
  }

  template <int vectors>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Row* weights, const mx::Word* a,
                                                       int64_t steps, float* sums,
                                                       int64_t sums_stride, Lookahead& lookahead) {
    for (int64_t first = 0; first < steps * step_words; first += step_words) {
      lookahead.step();
      const auto tokens_at = [&](int64_t word, int v) {
        return load_vector<I32>(a + ((first + word) * panel_tokens) + (v * lanes));
      };
      I32 dots[panel_rows][vectors];
      TILEWRIGHT_UNROLL
      for (int r = 0; r < panel_rows; ++r) {
        TILEWRIGHT_UNROLL
        for (int v = 0; v < vectors; ++v) dots[r][v] = tokens_at(start_word, v);
      }
#pragma GCC unroll 2
      for (int64_t word = 0; word < scale_word; ++word) {
        TILEWRIGHT_UNROLL
        for (int r = 0; r < panel_rows; ++r) {
          const U8 weight = as<U8>(U32{} + weights[r][first + word]);
          TILEWRIGHT_UNROLL
          for (int v = 0; v < vectors; ++v) {
            dots[r][v] = dot_bytes(weight, as<U8>(tokens_at(word, v)), dots[r][v]);
          }
        }
      }
      TILEWRIGHT_UNROLL
      for (int r = 0; r < panel_rows; ++r) {
        const F32 scale = splat(as<float>(weights[r][first + scale_word]));
        TILEWRIGHT_UNROLL
        for (int v = 0; v < vectors; ++v) {
          float* at = sums + (r * sums_stride) + (v * lanes);
          const F32 scaled =
              __builtin_convertvector(dots[r][v], F32) * as<F32>(tokens_at(scale_word, v));
          store_vector(at, fma(scaled, scale, load_vector<F32>(at)));
        }
      }
    }
  }
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
