// Sinkhorn's iterations in float64, for the references of mhc_sinkhorn and mhc_pre.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "ops/mhc/sinkhorn/sinkhorn.h"

namespace tilewright::mhc {

/// One token's iterations. Steps alternate between columns and rows, starting and ending with
/// columns.
class ReferenceSinkhorn {
 public:
  ReferenceSinkhorn(const double* logits, int64_t n, const MhcOptions& options)
      : n_(n), eps_(options.eps) {
    Matrix matrix{};
    for (int64_t j = 0; j < n; ++j) {
      const double* row = logits + (j * n);
      const double top = *std::max_element(row, row + n);
      double sum = 0;
      for (int64_t i = 0; i < n; ++i) sum += std::exp(row[i] - top);
      for (int64_t i = 0; i < n; ++i) {
        softmax_[j][i] = std::exp(row[i] - top) / sum;
        matrix[j][i] = softmax_[j][i] + eps_;
      }
    }
    states_.push_back(matrix);
    for (int step = 0; step < (2 * options.iters) - 1; ++step) {
      for (int64_t line = 0; line < n; ++line) {
        const double by = divisor(step, line);
        for (int64_t k = 0; k < n; ++k) at(matrix, step, line, k) /= by;
      }
      states_.push_back(matrix);
    }
  }

  double result(int64_t entry) const { return states_.back()[entry / n_][entry % n_]; }

  /// Writes the gradient of the logits. Terms of both signs cancel here, so each result takes the
  /// sum of all the magnitudes in `grad` as its own magnitude.
  void backward(const double* grad, Sum* logits) const {
    Matrix matrix{};
    double magnitude = 0;
    for (int64_t entry = 0; entry < n_ * n_; ++entry) {
      matrix[entry / n_][entry % n_] = grad[entry];
      magnitude += std::abs(grad[entry]);
    }
    for (int step = static_cast<int>(states_.size()) - 2; step >= 0; --step) {
      for (int64_t line = 0; line < n_; ++line) {
        double dot = 0;
        for (int64_t k = 0; k < n_; ++k) {
          dot += at(matrix, step, line, k) * at(states_[step + 1], step, line, k);
        }
        for (int64_t k = 0; k < n_; ++k) {
          at(matrix, step, line, k) = (at(matrix, step, line, k) - dot) / divisor(step, line);
        }
      }
    }
    for (int64_t j = 0; j < n_; ++j) {
      double dot = 0;
      for (int64_t i = 0; i < n_; ++i) dot += matrix[j][i] * softmax_[j][i];
      for (int64_t i = 0; i < n_; ++i) {
        logits[(j * n_) + i] = {softmax_[j][i] * (matrix[j][i] - dot), magnitude};
      }
    }
  }

 private:
  using Matrix = std::array<std::array<double, max_streams>, max_streams>;

  template <class M>
  static auto at(M& matrix, int step, int64_t line, int64_t k) -> decltype(matrix[0][0]) {
    return step % 2 == 0 ? matrix[k][line] : matrix[line][k];
  }

  double divisor(int step, int64_t line) const {
    double sum = eps_;
    for (int64_t k = 0; k < n_; ++k) sum += at(states_[step], step, line, k);
    return sum;
  }

  int64_t n_;
  double eps_;
  Matrix softmax_{};
  std::vector<Matrix> states_;  ///< The matrix before each step, and after the last.
};

}  // namespace tilewright::mhc
