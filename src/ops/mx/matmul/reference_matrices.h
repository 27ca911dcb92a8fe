// Products of one row in float64, for the references of grouped products and of experts.
#pragma once

#include "ops/mx/convert/convert.h"

namespace tilewright::mx {

/// Dequantised weights [E, N, K], with a bias [E, N].
class ReferenceMatrices {
 public:
  explicit ReferenceMatrices(const MXTensor& tensor,
                             const std::optional<TensorView>& bias = std::nullopt)
      : shape_(logical_shape(tensor)),
        values_(dequantize_reference(tensor)),
        bias_(bias ? to_doubles(*bias) : Array<double>(shape_[0] * shape_[1])) {}

  /// Returns a row of length K times the transpose of matrix e, plus that matrix's bias.
  Array<Sum> forward(int64_t e, const Array<Sum>& row) const {
    Array<Sum> out(shape_[1]);
    for (int64_t n = 0; n < shape_[1]; ++n) {
      for (int64_t k = 0; k < shape_[2]; ++k) add(out[n], row[k].times(at(e, n, k)));
      out[n].add(bias(e, n));
    }
    return out;
  }

  /// Returns a row of length N times matrix e.
  Array<Sum> backward(int64_t e, const Array<Sum>& row) const {
    Array<Sum> out(shape_[2]);
    for (int64_t n = 0; n < shape_[1]; ++n) {
      for (int64_t k = 0; k < shape_[2]; ++k) add(out[k], row[n].times(at(e, n, k)));
    }
    return out;
  }

  double bias(int64_t e, int64_t n) const { return bias_[(e * shape_[1]) + n]; }

  static void add(Sum& total, const Sum& term) {
    total = {total.value + term.value, total.magnitude + term.magnitude};
  }

 private:
  double at(int64_t e, int64_t n, int64_t k) const {
    return values_[(((e * shape_[1]) + n) * shape_[2]) + k];
  }

  Dims shape_;
  Array<double> values_;
  Array<double> bias_;
};

inline Array<Sum> row_of(const Array<double>& values, int64_t row, int64_t length) {
  Array<Sum> out(length);
  for (int64_t i = 0; i < length; ++i) out[i].add(values[(row * length) + i]);
  return out;
}

inline void add_to_row(Array<Sum>& out, int64_t row, const Array<Sum>& terms, double factor = 1) {
  for (int64_t i = 0; i < terms.size(); ++i) {
    ReferenceMatrices::add(out[(row * terms.size()) + i], terms[i].times(factor));
  }
}

}  // namespace tilewright::mx
