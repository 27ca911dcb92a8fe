// MX elements to floats, in their own order. For `.simd.cc` files.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/mx/format/mx_format.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int packs_per_block = mx::block_size / pack_size;

TILEWRIGHT_INLINE Pack scale_value(std::uint8_t scale) {
  // Byte 0 is the subnormal 2^-127, and byte 255 is NaN, not Inf: both set the top mantissa bit.
  const bool extreme = scale == 0 || scale == mx::nan_scale;
  return splat_pack(as<float>((std::uint32_t{scale} << 23) | (extreme ? 1U << 22 : 0)));
}

/// The unscaled values of `pack_size` elements. Only e2m1 heeds `order`.
template <MXFormat format, Order order = Order::natural>
TILEWRIGHT_INLINE Pack decode_pack(const std::uint8_t* codes) {
  if constexpr (format == MXFormat::e5m2) {
    return widen_halves(load_bytes_as_u16(codes) << 8);  // it is a float16 without the low byte
  } else if constexpr (format == MXFormat::e4m3) {
    // In a float16's fields it reads 2^8 too small, subnormals included.
    const I16 shifted = as<I16>(load_bytes_as_u16(codes) << 8) >> 1;
    const I16 is_nan = (shifted & 0x3f80) == 0x3f80;
    return widen_halves((as<U16>(shifted) & 0xbfff) | as<U16>(is_nan)) * splat_pack(256);
  } else {
    const U32 bytes = load_bytes_as_u32(codes);
    const U16 nibbles = as<U16>(bytes | (bytes << 12));
    // As bfloat16 bits, codes 2 to 7 rise in equal steps; a steeper line passes through 0 and 1.
    const I16 steps = as<I16>((nibbles & 7) << 6);
    const I16 magnitude = min(steps + 0x3f00, min(steps, I16{} + 128) * 252);
    return widen_bfloats<order>(as<U16>(magnitude) | ((nibbles & 8) << 12));
  }
}

inline constexpr U8 byte_numbers =
    []<std::uint8_t... i>(std::integer_sequence<std::uint8_t, i...>) {
      return U8{i...};
    }(std::make_integer_sequence<std::uint8_t, vector_bytes>{});

/// A row's last `count` weights, which are fewer than `size`, with zeros in place of what follows.
template <MXFormat format, int64_t size = mx::block_size>
struct PaddedWeights {
  std::uint8_t codes[std::max(mx::data_bytes(format, size), vector_bytes)] = {};
  std::uint8_t scales[size / mx::block_size] = {};

  TILEWRIGHT_INLINE PaddedWeights(const std::uint8_t* from_codes, const std::uint8_t* from_scales,
                                  int64_t count) {
    const int64_t bytes = mx::data_bytes(format, count);
    for (int64_t at = 0; at < bytes_of<decltype(codes)>; at += vector_bytes) {
      if (at >= bytes) break;
      U8 part = load_bytes(from_codes + at, bytes - at);
      if (format == MXFormat::e2m1 && count % 2 == 1) {
        part &= ~(as<U8>(byte_numbers == static_cast<std::uint8_t>(bytes - at - 1)) & 0xf0);
      }
      store_vector(codes + at, part);
    }
    for (int64_t block = 0; block < size / mx::block_size; ++block) {
      if (block * mx::block_size < count) scales[block] = from_scales[block];
    }
  }
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
