// Floating-point formats narrower than float32, described by their fields. The conversions here
// follow the definitions and are slow: they serve references and tests, never kernels.
#pragma once

#include <cstdint>

namespace tilewright {

// These types only store bits. GCC 12 has no bfloat16 type on x86, and kernels compute in float32
// anyway.
struct Half {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

struct FloatFormat {
  enum class Specials : std::uint8_t {
    ieee,      ///< The top exponent is Inf or NaN.
    nan_only,  ///< Only the top code is NaN.
    none,
  };

  int exponent_bits;
  int mantissa_bits;
  Specials specials;

  constexpr int bits() const { return 1 + exponent_bits + mantissa_bits; }
  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr std::uint32_t sign_bit() const { return 1U << (bits() - 1); }

  /// The code of the largest finite value.
  constexpr std::uint32_t max_code() const {
    switch (specials) {
      case Specials::ieee: return sign_bit() - 1 - (1U << mantissa_bits);
      case Specials::nan_only: return sign_bit() - 2;
      default: return sign_bit() - 1;
    }
  }

  constexpr int max_exponent() const {
    return static_cast<int>(max_code() >> mantissa_bits) - bias();
  }

  double decode(std::uint32_t code) const;

  /// Rounds to nearest even. A value past the largest finite one gives that one with `saturate`,
  /// and otherwise the next code, which is Inf in an IEEE format.
  std::uint32_t encode(double value, bool saturate = false) const;
};

namespace formats {
inline constexpr FloatFormat float16{5, 10, FloatFormat::Specials::ieee};
inline constexpr FloatFormat bfloat16{8, 7, FloatFormat::Specials::ieee};
inline constexpr FloatFormat e5m2{5, 2, FloatFormat::Specials::ieee};
inline constexpr FloatFormat e4m3{4, 3, FloatFormat::Specials::nan_only};
inline constexpr FloatFormat e2m1{2, 1, FloatFormat::Specials::none};
}  // namespace formats

}  // namespace tilewright
