#pragma once

#include "core/arithmetic.h"

namespace tilewright::mx {

/// sums[row][col] += sum over n of grad[row][n] * weights[n][col]
struct FloatProduct {
  const float* grad;
  int64_t grad_stride;
  const float* weights;
  float* sums;
  int64_t stride;  ///< Of `weights` and `sums`, whose rows have room for whole blocks.
  int64_t rows;
  int64_t cols;
  int64_t depth;
};

struct BackwardKernels {
  void (*multiply)(const FloatProduct& product);
};

}  // namespace tilewright::mx
