#pragma once

#include <span>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Writes 1.0 to `out` (float32, shape [1]) if any element of any tensor is NaN or infinite, and
/// 0.0 otherwise.
///
/// The list may be empty, and may mix float64, float32, float16 and bfloat16.
void non_finite_check(std::span<const TensorView> tensors, const MutableTensorView& out,
                      const Context& context = {});

}  // namespace tilewright
