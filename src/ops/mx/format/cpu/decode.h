// Decodes stored elements to floats, in their stored order. Only kernels that are compiled for an
// instruction set may include this.
//
// Kernels decode a *step* of 32 elements at a time, which is one block or two.
#pragma once

#include "ops/mx/format/cpu/scale_tables.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

inline constexpr int64_t decode_step = 32;

constexpr bool has_element(MXFormat format, FloatFormat element) {
  const FloatFormat own = mx::describe(format).element;
  return own.exponent_bits == element.exponent_bits && own.mantissa_bits == element.mantissa_bits;
}

/// Moves `pack_size` e4m3 codes into the fields of float16. Each result is the element's value
/// times 2^-8, even for subnormals. The NaN code comes out finite, so the caller must deal with it.
TILEWRIGHT_INLINE U16 e4m3_as_halves(const std::uint8_t* codes) {
  return as<U16>(as<I16>(load_bytes_as_u16(codes) << 8) >> 1) & 0xbfff;
}

/// Returns the unscaled values of `pack_size` elements. `order` affects only 4-bit formats.
template <MXFormat format, Order order>
TILEWRIGHT_INLINE Pack decode_elements(const std::uint8_t* codes) {
  if constexpr (has_element(format, formats::e5m2)) {
    return widen_halves(load_bytes_as_u16(codes) << 8);  // e5m2 is the high byte of a float16.
  } else if constexpr (has_element(format, formats::e4m3)) {
    const U16 halves = e4m3_as_halves(codes);
    return widen_halves(halves | as<U16>((halves & 0x3f80) == 0x3f80)) * splat_pack(256);
  } else {
    static_assert(has_element(format, formats::e2m1), "this element type needs a decoder");
    const U32 bytes = load_bytes_as_u32(codes);
    const U16 nibbles = as<U16>(bytes | (bytes << 12));
    // The bfloat16 bits of codes 2 to 7 lie on a line, and those of codes 0 and 1 on a steeper one,
    // so the magnitude is the lesser of the two lines.
    const I16 steps = as<I16>((nibbles & 7) << 6);
    const I16 magnitude = min(steps + 0x3f00, min(steps, I16{} + 128) * 252);
    return widen_bfloats<order>(as<U16>(magnitude) | ((nibbles & 8) << 12));
  }
}

/// Decodes the pack that starts `at` elements into a step, and applies its block scales.
template <MXFormat format, Order order = Order::natural>
TILEWRIGHT_INLINE Pack decode_pack(const std::uint8_t* codes, const std::uint8_t* scales,
                                   int64_t at) {
  constexpr mx::Format description = mx::describe(format);
  static_assert(description.block >= (order == Order::natural ? lanes : pack_size));
  const auto scale_at = [&](int64_t element) {
    return splat(scale_values<description.scale>[scales[element / description.block]]);
  };
  return decode_elements<format, order>(codes + mx::data_bytes(format, at)) *
         Pack{scale_at(at), scale_at(at + lanes)};
}

inline constexpr U8 byte_numbers =
    []<std::uint8_t... i>(std::integer_sequence<std::uint8_t, i...>) {
      return U8{i...};
    }(std::make_integer_sequence<std::uint8_t, vector_bytes>{});

/// A copy of a row's last `count` elements, padded with zeros to a whole step of `size`.
template <MXFormat format, int64_t size = decode_step>
struct PaddedStep {
  std::uint8_t codes[std::max(mx::data_bytes(format, size), vector_bytes)] = {};
  std::uint8_t scales[mx::block_count(format, size)] = {};

  TILEWRIGHT_INLINE PaddedStep(const std::uint8_t* from_codes, const std::uint8_t* from_scales,
                               int64_t count) {
    constexpr mx::Format description = mx::describe(format);
    const int64_t bytes = mx::data_bytes(format, count);
    for (int64_t at = 0; at < bytes_of<decltype(codes)>; at += vector_bytes) {
      if (at >= bytes) break;
      U8 part = load_bytes(from_codes + at, bytes - at);
      if (description.bits() == 4 && description.allows_partial_block && count % 2 == 1) {
        part &= ~(as<U8>(byte_numbers == static_cast<std::uint8_t>(bytes - at - 1)) & 0xf0);
      }
      store_vector(codes + at, part);
    }
    for (int64_t block = 0; block < bytes_of<decltype(scales)>; ++block) {
      // Missing blocks get a byte that is a normal number in every scale type. Byte 0 would be a
      // subnormal in e8m0, and Intel's cores multiply those slowly.
      constexpr std::uint8_t harmless = 0x40;
      scales[block] = block * description.block < count ? from_scales[block] : harmless;
    }
  }
};

/// Calls `body(number, codes, scales)` for each step of `size` elements in a row of `length`. The
/// last is padded with zeros.
template <MXFormat format, int64_t size = decode_step, class Body>
TILEWRIGHT_INLINE void for_each_step(const std::uint8_t* codes, const std::uint8_t* scales,
                                     int64_t length, Body body) {
  const int64_t whole_steps = length / size;
  for (int64_t step = 0; step < whole_steps; ++step) {
    body(step, codes, scales);
    codes += mx::data_bytes(format, size);
    scales += mx::block_count(format, size);
  }
  if (length % size > 0) {
    const PaddedStep<format, size> last(codes, scales, length % size);
    body(whole_steps, last.codes, last.scales);
  }
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
