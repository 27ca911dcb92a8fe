// A shortcut for the float32 engine on a few tokens, where decoding is most of the work. It decodes
// e4m3 weights as if none were NaN and no scale were huge, and checks that once at the end.
#pragma once

#include "ops/mx/matmul/cpu/engines/float_arithmetic.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

constexpr bool suits_e4m3_shortcut(MXFormat format) {
  return has_element(format, formats::e4m3) && mx::describe(format).scale == mx::ScaleType::e8m0;
}

/// Each scale times the factor 2^8 that `e4m3_as_halves` leaves out, or NaN if that overflows.
inline constexpr std::array<float, 256> e4m3_half_scales = [] {
  std::array<float, 256> scales{};
  for (std::size_t byte = 0; byte < 256; ++byte) {
    scales[byte] =
        scale_values<mx::ScaleType::e8m0>[std::min<std::size_t>(byte + 8, mx::nan_scale)];
  }
  return scales;
}();

template <class Arithmetic>
struct WithE4m3Shortcut : Arithmetic {
  using Arithmetic::step;
  static constexpr int shortcut_tokens = 3;

  /// Fills `sums`, which must be zero, with the same bits that `add` would give. Returns false and
  /// leaves them alone if a code or a sum was NaN.
  template <int rows, int tokens>
  TILEWRIGHT_INLINE static bool shortcut(const std::uint8_t* const (&codes)[rows],
                                         const std::uint8_t* const (&scales)[rows], int64_t blocks,
                                         const mx::Word* a, int64_t a_stride,
                                         F32 (&sums)[rows][tokens]) {
    constexpr int64_t checked = std::min(step, vector_bytes);
    using Codes = Vector<std::uint8_t, checked>;
    Codes largest{};
    F32 partial[rows][tokens] = {};
    for (int64_t block = 0; block < blocks; ++block) {
      TILEWRIGHT_UNROLL
      for (int r = 0; r < rows; ++r) {
        const std::uint8_t* own = codes[r] + (block * step);
        prefetch(own, 1024);
        const Pack scale = splat_pack(e4m3_half_scales[scales[r][block]]);
        TILEWRIGHT_UNROLL
        for (int64_t at = 0; at < step; at += pack_size) {
          if (at % checked == 0) largest = max<Codes>(largest, load_vector<Codes>(own + at) | 0x80);
          const Pack weights = widen_halves(e4m3_as_halves(own + at)) * scale;
          TILEWRIGHT_UNROLL
          for (int t = 0; t < tokens; ++t) {
            const mx::Word* words = a + (t * a_stride) + (block * step) + at;
            partial[r][t] = fma(weights.low, load_vector<F32>(words), partial[r][t]);
            partial[r][t] = fma(weights.high, load_vector<F32>(words + lanes), partial[r][t]);
          }
        }
      }
    }

    std::uint64_t nan_codes = 0;
    const auto words = as<Vector<std::uint64_t, checked / 8>>(largest == 0xff);
    for (int i = 0; i < checked / 8; ++i) nan_codes |= words[i];
    return nan_codes == 0 && keep_unless_nan(partial, sums);
  }
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
