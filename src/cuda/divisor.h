// Fast division in kernels, by a number that the host knows.
#pragma once

#include <bit>

#include "cuda/constants.h"

namespace tilewright::cuda {

/// A divisor as a multiplier and a shift, for dividends below 2^63. A GPU's own 64-bit division is
/// a slow subroutine, which first waits for every load in flight.
struct Divisor {
  Divisor() = default;

  /// Zero is replaced by one. Only an empty job has such a divisor, and it never divides.
  Divisor(int64_t divisor)
      : value(divisor > 0 ? divisor : 1),
        shift(static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1)))),
        multiplier(static_cast<uint64_t>((__uint128_t{1} << (63 + shift)) / value) + 1) {}

  int64_t value;
  int shift;
  uint64_t multiplier;
};

}  // namespace tilewright::cuda
