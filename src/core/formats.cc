// Scalar conversions between float64 and the narrow floating-point formats.
#include "core/formats.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tilewright {

double FloatFormat::decode(std::uint32_t code) const {
  const double sign = (code & sign_bit()) != 0 ? -1.0 : 1.0;
  const std::uint32_t magnitude = code & (sign_bit() - 1);
  if (magnitude > max_code()) {
    const bool infinite = specials == Specials::ieee && magnitude == max_code() + 1;
    return infinite ? sign * std::numeric_limits<double>::infinity()
                    : std::numeric_limits<double>::quiet_NaN();
  }
  const int exponent = static_cast<int>(magnitude >> mantissa_bits);
  const std::uint32_t one = 1U << mantissa_bits;
  const std::uint32_t significand = (magnitude & (one - 1)) + (exponent > 0 ? one : 0);
  return sign * std::ldexp(significand, std::max(exponent, 1) - bias() - mantissa_bits);
}

std::uint32_t FloatFormat::encode(double value, bool saturate) const {
  if (std::isnan(value)) return sign_bit() - 1;
  const std::uint32_t sign = std::signbit(value) ? sign_bit() : 0;
  const double magnitude = std::min(std::abs(value), 2 * decode(max_code()));

  // Codes rise with magnitude, one for each representable value, so a carry out of the mantissa
  // gives the right code.
  const int min_exponent = 1 - bias();
  const int exponent =
      magnitude == 0 ? min_exponent : std::max(std::ilogb(magnitude), min_exponent);
  const double steps = std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent));
  const auto code =
      static_cast<std::uint32_t>(((exponent - min_exponent) << mantissa_bits) + steps);
  return sign | std::min(code, saturate ? max_code() : max_code() + 1);
}

}  // namespace tilewright
