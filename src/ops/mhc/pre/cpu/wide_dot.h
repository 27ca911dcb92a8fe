// Sums of products in float64, for values whose products overflow or vanish in float32.
#pragma once

#include "cpu/simd/simd.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

template <class T>
[[gnu::noinline]] double wide_dot(const T* a, const T* b, int64_t width) {
  WidePack sums{};
  for_each_pack({0, width}, [&](int64_t at, auto count) {
    const auto get = [&](const T* row) { return widen(load<Order::any>(row + at, count)); };
    sums = sums + (get(a) * get(b));
  });
  const F64 sum = (sums.parts[0] + sums.parts[1]) + (sums.parts[2] + sums.parts[3]);
  double total = 0;
  for (int i = 0; i < lanes / 2; ++i) total += sum[i];
  return total;
}

/// Adds up `squares`, the partial sums of a row's squares. If the total is too near either end of
/// float32's range, the row is summed again in float64.
template <class T>
TILEWRIGHT_INLINE double total_of_squares(Pack squares, const T* row, int64_t width) {
  const float sum = sum_lanes(squares.low + squares.high);
  return sum > 0x1p-80F && sum < 0x1p127F ? sum : wide_dot(row, row, width);
}

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
