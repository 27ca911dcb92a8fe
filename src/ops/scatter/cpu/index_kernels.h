// The interface of the CPU kernels that read an index. One *surveys* it for its range and its
// order.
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

  /// sums[i] = offsets[i] + index[i], except that an entry of -1 stays -1.
  void (*add_offsets)(DType dtype, const void* index, const int64_t* offsets, int64_t count,
                      int64_t* sums);
};

}  // namespace tilewright::scatter::on_cpu
