// A shortcut for the float32 engine on a few tokens, where decoding is most of the work. It serves
// MXFP4 with AVX2. Those weights have at most three significant bits, so under usual scales one
// byte lookup gives their float16. We store that, and widen it to float32 as we load it again.
#pragma once

#include "ops/mx/matmul/cpu/engines/float_arithmetic.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

constexpr bool suits_float16_shortcut(MXFormat format) {
  return mx::describe(format).bits() == 4 && mx::describe(format).scale == mx::ScaleType::e8m0;
}

/// For each scale byte, the scaled elements as the high byte of a float16, or NaN where that byte
/// cannot hold them. All MXFP4 elements fit under scales from 2^-15 to 2^13.
template <MXFormat format>
inline constexpr std::array<HalfTable, 256> half_tables = [] {
  std::array<HalfTable, 256> tables{};
  for (unsigned scale = 0; scale < 256; ++scale) {
    for (unsigned code = 0; code < 16; ++code) {
      const int bits = scaled_element(mx::describe(format), code, scale);
      const int exponent = ((bits >> 7) & 0xff) - 127 + 15;
      const int significand = 4 | ((bits >> 5) & 3);
      int magnitude = 0x7e;
      if ((bits & 0x7fff) == 0) {
        magnitude = 0;
      } else if (exponent > 0 && exponent < 31) {
        magnitude = ((exponent - 1) << 2) + significand;
      } else if (exponent == 0 || (exponent == -1 && significand == 4)) {
        magnitude = significand >> (1 - exponent);
      }
      tables[scale].high[code] = static_cast<std::uint8_t>(((bits >> 8) & 0x80) | magnitude);
    }
  }
  return tables;
}();

template <class Arithmetic>
struct WithFloat16Shortcut : Arithmetic {
  using Arithmetic::step;
  static constexpr int shortcut_tokens = 3;  // With more tokens, loads would be the bottleneck.

  /// Fills `sums`, which must be zero, with the same bits that `add` would give. Returns false and
  /// leaves them alone if the rows are too short, or a weight may have been out of range.
  template <int rows, int tokens>
  TILEWRIGHT_INLINE static bool shortcut(const std::uint8_t* const (&codes)[rows],
                                         const std::uint8_t* const (&scales)[rows], int64_t blocks,
                                         const mx::Word* a, int64_t a_stride,
                                         F32 (&sums)[rows][tokens]) {
    // Lookups run this many blocks early, so that no load waits for the store that feeds it.
    constexpr int64_t ahead = 4;
    if (blocks < ahead) return false;
    LookedUpHalves ring[ahead][rows];
    F32 partial[rows][tokens] = {};
    const auto fill = [&](int64_t block, LookedUpHalves* slot) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        look_up_halves(codes[r] + (block * (step / 2)),
                       half_tables<Arithmetic::format>[scales[r][block]], slot[r]);
      }
    };
    const auto use = [&](int64_t block, const LookedUpHalves* slot) {
      TILEWRIGHT_UNROLL
      for (int v = 0; v < step / lanes; ++v) {
        F32 weights[rows];
        TILEWRIGHT_UNROLL
        for (int r = 0; r < rows; ++r) weights[r] = slot[r].widen(v);
        TILEWRIGHT_UNROLL
        for (int t = 0; t < tokens; ++t) {
          const auto words = load_vector<F32>(a + (t * a_stride) + (block * step) + (v * lanes));
          TILEWRIGHT_UNROLL
          for (int r = 0; r < rows; ++r) partial[r][t] = fma(weights[r], words, partial[r][t]);
        }
      }
    };

#pragma GCC unroll 1
    for (int64_t block = 0; block < ahead; ++block) fill(block, ring[block]);
    for (int64_t block = ahead; block < blocks; ++block) {
      LookedUpHalves* slot = ring[block & (ahead - 1)];
      use(block - ahead, slot);
      fill(block, slot);
    }
#pragma GCC unroll 1
    for (int64_t block = blocks - ahead; block < blocks; ++block) {
      use(block, ring[block & (ahead - 1)]);
    }

    return keep_unless_nan(partial, sums);
  }
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
