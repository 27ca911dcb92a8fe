// Helpers for the *references*: the scalar float64 code that specifies each operator.
#pragma once

#include <cmath>
#include <vector>

#include "core/arithmetic.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// A result with the sum of its terms' magnitudes, which bounds a kernel's rounding error.
struct Sum {
  double value = 0;
  double magnitude = 0;

  void add(double term) {
    value += term;
    magnitude += std::abs(term);
  }

  Sum times(double factor) const { return {value * factor, magnitude * std::abs(factor)}; }
};

/// A row-major array that takes the signed indices used everywhere else.
template <class T>
class Array {
 public:
  explicit Array(int64_t count) : values_(static_cast<std::size_t>(count)) {}

  int64_t size() const { return std::ssize(values_); }
  T& operator[](int64_t i) { return values_[static_cast<std::size_t>(i)]; }
  const T& operator[](int64_t i) const { return values_[static_cast<std::size_t>(i)]; }
  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

 private:
  std::vector<T> values_;
};

/// The elements of a CPU tensor in row-major order. Bytes of an MX dtype are read as uint8.
Array<double> to_doubles(const TensorView& view);

}  // namespace tilewright
