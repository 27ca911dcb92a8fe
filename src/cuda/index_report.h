// How a kernel tells the host of an index out of range, without either waiting for the other.
#pragma once

#include "cuda/constants.h"
#include "tilewright/tensor.h"

namespace tilewright::cuda {

/// The report lies in mapped host memory, and holds the first error until the host has thrown it.
struct IndexReport {
  static constexpr int empty = 0, being_written = 1, ready = 2;

  struct Finding {
    const char* op;
    const char* name;
    Dims shape;
    Range allowed;
    int64_t position;  ///< The index's position in row-major order.
    int64_t value;
  };

  int state = empty;
  Finding finding{};
};

}  // namespace tilewright::cuda
