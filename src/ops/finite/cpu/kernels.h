#pragma once

#include "core/arithmetic.h"
#include "tilewright/dtype.h"

namespace tilewright::finite {

struct Kernels {
  /// Whether these bytes, which start and end at an element, hold a NaN or an Inf.
  bool (*any_non_finite)(DType dtype, const void* data, int64_t bytes);
};

}  // namespace tilewright::finite
