#pragma once

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// out = sum of dy * y along `dim`: the first half of softmax's backward pass, and
/// FlashAttention's delta.
///
/// `dy` and `y` share a shape and a dtype (float32, float16 or bfloat16). `out` is float32 and has
/// that shape without `dim`.
void softmax_grad_front(const TensorView& dy, const TensorView& y, const MutableTensorView& out,
                        int dim = -1, const Context& context = {});

/// out = y * (dy - sum of dy * y along `dim`), where y is the softmax's output.
///
/// All three share a shape and a dtype (float32, float16 or bfloat16). `out` may be `dy`.
void softmax_grad(const TensorView& dy, const TensorView& y, const MutableTensorView& out,
                  int dim = -1, const Context& context = {});

}  // namespace tilewright
