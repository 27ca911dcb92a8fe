// Transposes a square of 32-bit values in registers. For `.simd.cc` and `.amx.cc` files.
#pragma once

#include "cpu/simd/simd.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Transposes by swapping the two off-diagonal quarters of the square, then those of each quarter,
/// and so on down to single lanes.
template <int distance = lanes / 2, class V>
TILEWRIGHT_INLINE void transpose_square(V (&rows)[lanes]) {
  TILEWRIGHT_UNROLL
  for (int row = 0; row < lanes; ++row) {
    if ((row & distance) != 0) continue;
    const auto [upper, lower] = exchange_lanes<distance>(rows[row], rows[row + distance]);
    rows[row] = upper;
    rows[row + distance] = lower;
  }
  if constexpr (distance > 1) transpose_square<distance / 2>(rows);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
