// Decodes a block of MXFP8 to bfloat16 in 16-bit integers, which takes a third of the time of going
// through float32. It needs TILEWRIGHT_HAS_BF16_DOT.
//
// A normal element's bits are its code, shifted into place, plus an offset that depends only on the
// scale. Zero, the subnormals, Inf and NaN each need an offset of their own, so a lookup gives it.
#pragma once

#include "ops/mx/format/cpu/decode.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

template <MXFormat format>
class Fp8AsBFloat16 {
 public:
  /// Returns the scaled elements in their stored order.
  TILEWRIGHT_INLINE static U16 decode(const std::uint8_t* codes, const std::uint8_t* scale) {
    if (*scale < least_scale || *scale > greatest_scale) [[unlikely]] {
      const Pack values = decode_pack<format>(codes, scale, 0);
      return as<U16>(narrow(as<I32>(values.low) >> 16, as<I32>(values.high) >> 16));
    }
    const U16 bytes = as<U16>(load_signed_bytes(codes));
    const U16 rank = (bytes + non_finite_codes) & 0x7f;
    const U16 offset = permute(load_vector<U16>(&offsets[*scale]), min(rank, U16{} + normal_rank));
    return ((rank << shift) + offset) | (bytes & 0x8000);
  }

 private:
  static constexpr FloatFormat element = mx::describe(format).element;
  static constexpr int shift = formats::bfloat16.mantissa_bits - element.mantissa_bits;

  /// A magnitude's *rank* counts from the first code that is not finite, and wraps around to zero
  /// and the subnormals. All the ranks from `normal_rank` on are thus normal numbers.
  static constexpr std::uint16_t non_finite_codes = 0x7f - element.max_code();
  static constexpr std::uint16_t normal_rank = non_finite_codes + (1 << element.mantissa_bits);

  /// Under these scales, no element becomes subnormal or overflows.
  static constexpr int least_scale = element.bias() + element.mantissa_bits;
  static constexpr int greatest_scale = mx::nan_scale - 1 - element.max_exponent();

  struct alignas(vector_bytes) Offsets {
    std::uint16_t by_rank[pack_size];
  };

  static constexpr std::array<Offsets, 256> offsets = [] {
    constexpr bool has_infinity = element.specials == FloatFormat::Specials::ieee;
    std::array<Offsets, 256> tables{};
    for (unsigned scale = least_scale; scale <= greatest_scale; ++scale) {
      for (unsigned rank = 0; rank <= normal_rank; ++rank) {
        unsigned bits = rank == 0 && has_infinity ? 0x7f80 : 0x7fc0;
        if (rank >= non_finite_codes)
          bits = scaled_element(mx::describe(format), rank - non_finite_codes, scale);
        tables[scale].by_rank[rank] = static_cast<std::uint16_t>(bits - (rank << shift));
      }
    }
    return tables;
  }();
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
