// A stand-in for CUB's stable sort.
#pragma once

#include <algorithm>
#include <numeric>

#include "driver.h"

namespace cub {

struct DeviceRadixSort {
  template <class Key, class Value>
  // NOLINTNEXTLINE(readability-identifier-naming)
  static cudaError_t SortPairs(const void* temporary, std::size_t& bytes, const Key* keys,
                               Key* sorted_keys, const Value* values, Value* sorted_values,
                               int count, int first_bit, int end_bit, cudaStream_t stream) {
    // Like CUB, it reports any failure that an earlier call has left behind.
    if (const cudaError_t earlier = cudaGetLastError(); earlier != cudaSuccess) return earlier;
    bytes = 64;
    if (temporary == nullptr) return cudaSuccess;
    return stand_in::enqueue(stream, [=] {
      std::vector<int> order(static_cast<std::size_t>(count));
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {},
                               [&](int i) { return keys[i] % (1ULL << end_bit) >> first_bit; });
      std::ranges::transform(order, sorted_keys, [&](int i) { return keys[i]; });
      std::ranges::transform(order, sorted_values, [&](int i) { return values[i]; });
    });
  }
};

}  // namespace cub
