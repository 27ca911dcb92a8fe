// How a block of weights becomes operands, and how those are multiplied. For `.simd.cc` files.
#pragma once

#include "ops/mx/cpu/decode.h"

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

TILEWRIGHT_INLINE F32 multiply_floats(F32 a, F32 b, F32 sum) { return fma(a, b, sum); }

template <MXFormat weights>
struct Float32Engine {
  static constexpr MXFormat format = weights;
  static constexpr int block_vectors = mx::block_size / lanes;
  using Block = std::array<F32, block_vectors>;
  static constexpr auto multiply_add = multiply_floats;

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

TILEWRIGHT_INLINE F32 multiply_pairs(F32 a, F32 b, F32 sum) {
  return dot_pairs(as<U32>(a), as<U32>(b), sum);
}

/// Twice the rate, for activations that are bfloat16 exactly, as MX values are. Each lane of an F32
/// here holds two of them.
template <MXFormat weights>
struct BFloat16Engine {
  static constexpr MXFormat format = weights;
  static constexpr int block_vectors = 1;
  using Block = std::array<F32, block_vectors>;
  static_assert(pack_size == mx::block_size);
  static constexpr auto multiply_add = multiply_pairs;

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

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
