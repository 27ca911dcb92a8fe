#pragma once

#include "core/arithmetic.h"
#include "tilewright/dtype.h"

namespace tilewright::scatter::on_cpu {

struct IndexFacts {
  int64_t largest = -1;
  bool any_negative = false;
  bool sorted = true;  ///< Meaningless if any is negative.
};

struct IndexKernels {
  /// Of `count` dense values, at least one.
  IndexFacts (*survey)(DType dtype, const void* index, int64_t count);
};

}  // namespace tilewright::scatter::on_cpu
