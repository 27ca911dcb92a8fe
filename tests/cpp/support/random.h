// Seeded random sizes, layouts and values for test tensors.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <random>

#include "core/arithmetic.h"
#include "tilewright/tensor.h"

namespace tilewright::test {

enum class Layout : std::uint8_t {
  any,
  aligned,  ///< Row-major, from a multiple of 64 bytes.
  shifted,  ///< Row-major, from one element after that.
};

class Random {
 public:
  // Set these to aim at one kernel.
  Layout layout = Layout::any;
  std::optional<DType> dtype;

  explicit Random(int seed) : engine_(static_cast<std::uint64_t>(seed)) {}

  /// Both ends included.
  int64_t between(int64_t low, int64_t high) {
    return std::uniform_int_distribution<int64_t>(low, high)(engine_);
  }

  bool one_in(int64_t cases) { return between(1, cases) == 1; }
  double normal() { return std::normal_distribution<double>()(engine_); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  DType float_dtype() {
    return dtype ? *dtype : pick({DType::float32, DType::float16, DType::bfloat16});
  }

  /// Mostly at or beside a power of two, where loops change their ways; now and then zero.
  int64_t size(int64_t max) {
    if (one_in(25)) return 0;
    int64_t power = 1;
    while (power < max && !one_in(6)) power *= 2;
    return std::clamp<int64_t>(one_in(3) ? between(1, max) : power + between(-1, 1), 1, max);
  }

  /// Up to `max_rank` axes whose product is at most `max_elements`.
  Dims shape(int max_rank, int64_t max_elements) {
    Dims dims;
    for (int64_t axes = between(0, max_rank); axes > 0; --axes) {
      dims.push_back(size(max_elements));
      max_elements /= std::max<int64_t>(dims[dims.size() - 1], 1);
    }
    return dims;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace tilewright::test
