// The interface of the CPU kernel that *surveys* an index for its range and its order.
#pragma once

#include "core/arithmetic.h"
#include "tilewright/dtype.h"

namespace tilewright::scatter::on_cpu {

struct IndexFacts {
  int64_t largest = -1;
  bool any_negative = false;
  bool sorted = true;  ///< Meaningless if any entry is negative.
};

struct IndexKernels {
  /// Surveys `count` entries without gaps. `count` must be at least 1.
  IndexFacts (*survey)(DType dtype, const void* index, int64_t count);
};

}  // namespace tilewright::scatter::on_cpu
