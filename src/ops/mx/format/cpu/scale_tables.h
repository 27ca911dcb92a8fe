// Compile-time tables of the value of each scale byte, alone and times each 4-bit code. Each of the
// 256 scale bytes has its own table of codes, so one lookup both decodes and scales, and no scale
// is a special case.
#pragma once

#include <limits>

#include "cpu/simd/simd.h"
#include "ops/mx/format/mx_format.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

/// The value of a code that is finite.
constexpr double value_of(FloatFormat format, unsigned code) {
  const unsigned one = 1U << format.mantissa_bits;
  const unsigned magnitude = code & (format.sign_bit() - 1);
  const auto exponent = static_cast<int>(magnitude / one);
  const double value = ((magnitude % one) + (exponent > 0 ? one : 0)) *
                       power_of_two(std::max(exponent, 1) - format.bias() - format.mantissa_bits);
  return code == magnitude ? value : -value;
}

constexpr bool is_nan_scale(mx::ScaleType type, unsigned byte) {
  switch (type) {
    case mx::ScaleType::e8m0: return byte == mx::nan_scale;
    case mx::ScaleType::e4m3: return (byte & 0x7f) == 0x7f;
  }
  __builtin_unreachable();
}

/// The value of a scale byte that is not NaN.
constexpr double value_of(mx::ScaleType type, unsigned byte) {
  switch (type) {
    case mx::ScaleType::e8m0: return power_of_two(static_cast<int>(byte) - mx::scale_bias);
    case mx::ScaleType::e4m3: return value_of(formats::e4m3, byte);
  }
  __builtin_unreachable();
}

template <mx::ScaleType type>
inline constexpr std::array<float, 256> scale_values = [] {
  std::array<float, 256> values{};
  for (unsigned byte = 0; byte < 256; ++byte) {
    values[byte] = is_nan_scale(type, byte) ? std::numeric_limits<float>::quiet_NaN()
                                            : static_cast<float>(value_of(type, byte));
  }
  return values;
}();

/// Returns an element times its scale as bfloat16 bits. The product is exact unless it overflows.
constexpr std::uint16_t scaled_element(const mx::Format& format, unsigned code, unsigned scale) {
  if (is_nan_scale(format.scale, scale)) return 0x7fc0;
  const double value = value_of(format.element, code) * value_of(format.scale, scale);
  if (value >= 0x1p128) return 0x7f80;
  if (value <= -0x1p128) return 0xff80;
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16);
}

/// For each scale byte of a 4-bit format, a `Table` of the sixteen values.
template <MXFormat format, class Table>
inline constexpr std::array<Table, 256> scaled_tables = [] {
  constexpr mx::Format description = mx::describe(format);
  std::array<Table, 256> tables{};
  for (unsigned scale = 0; scale < 256; ++scale) {
    for (unsigned code = 0; code < 16; ++code) {
      tables[scale].set(static_cast<int>(code), scaled_element(description, code, scale));
    }
  }
  return tables;
}();

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
