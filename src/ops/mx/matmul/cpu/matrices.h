// The weights of a product, as its tiles read them.
#pragma once

#include "ops/mx/matmul/cpu/float_rows.h"

namespace tilewright::mx::on_cpu {

/// A matrix [N, K] for each group of rows, perhaps with a bias [N] and tensor scales [N].
class Matrices {
 public:
  /// `tensor` is [E, N, K], or [N, K] for one group.
  Matrices(cpu::Call& call, const MXTensor& tensor,
           const std::optional<TensorView>& bias = std::nullopt);

  MXFormat format() const { return rows_.format(); }
  int64_t n() const { return n_; }
  int64_t k() const { return k_; }

  StoredMatrix part(int64_t group, Range rows, Range cols) const {
    return rows_.part({(group * n_) + rows.begin, (group * n_) + rows.end}, cols);
  }

  /// If tensor scales differ between the rows of some matrix, returns the least nonzero magnitude
  /// of any tensor scale. It compares values rather than strides, because layers store a scale for
  /// every row even when all are equal.
  std::optional<float> least_differing_scale() const;

  /// These two write the values for `rows` to `memory` and return it. They return null if the
  /// weights have no bias, or no tensor scales.
  const float* bias(int64_t group, Range rows, float* memory) const {
    return read(bias_, group, rows, memory);
  }
  const float* tensor_scales(int64_t group, Range rows, float* memory) const {
    return read(tensor_scale_, group, rows, memory);
  }

 private:
  const float* read(const std::optional<TensorView>& table, int64_t group, Range rows,
                    float* memory) const;

  const cpu::Call& call_;
  StoredRows rows_;
  int64_t n_;
  int64_t k_;
  std::optional<TensorView> bias_;          ///< [E, N]
  std::optional<TensorView> tensor_scale_;  ///< [E, N]
};

}  // namespace tilewright::mx::on_cpu
