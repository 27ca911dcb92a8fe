// The gradient of softmax, and the backward passes that give its second derivative.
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

/// Both have the shape and dtype of `dy`.
struct SoftmaxGradients {
  MutableTensorView dy;
  MutableTensorView y;
};

/// The backward pass of softmax_grad_front, where `grad` is the gradient of its result and has that
/// shape and dtype: out.dy = grad * y, and out.y = grad * dy.
void softmax_grad_front_backward(const TensorView& grad, const TensorView& dy, const TensorView& y,
                                 const SoftmaxGradients& out, int dim = -1,
                                 const Context& context = {});

/// The backward pass of softmax_grad, where `grad`, like `dy`, is the gradient of its result. With
/// z and s the sums of dy * y and of grad * y along `dim`:
///
///     out.dy = y * (grad - s)
///     out.y = grad * (dy - z) - s * dy
void softmax_grad_backward(const TensorView& grad, const TensorView& dy, const TensorView& y,
                           const SoftmaxGradients& out, int dim = -1, const Context& context = {});

}  // namespace tilewright
