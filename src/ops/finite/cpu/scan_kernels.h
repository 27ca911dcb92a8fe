// The interface of non_finite_check's CPU kernel.
#pragma once

#include "core/arithmetic.h"
#include "tilewright/dtype.h"

namespace tilewright::finite::on_cpu {

struct Kernels {
  /// Whether these bytes, which start and end at an element, hold a NaN or an Inf.
  /// `next` is what will probably be read after them, and need not be valid.
  bool (*any_non_finite)(DType dtype, const void* data, int64_t bytes, const void* next);
};

}  // namespace tilewright::finite::on_cpu
