// mx_grouped_matmul and its backward pass, between the public functions and the back ends.
//
// A back end gets checked arguments with any strides, and stages them with its own `Call`. It
// checks the values of `offsets`, since it alone can read them. Every output that it is
// given has elements, but any other size may be zero.
#pragma once

#include "ops/back_ends.h"
#include "ops/mx/matmul/matmul_backward.h"

namespace tilewright::mx {

inline constexpr const char* grouped_name = "mx_grouped_matmul";
inline constexpr const char* grouped_backward_name = "mx_grouped_matmul_backward";

/// a [M, K], b [E, N, K], bias [E, N] and offsets [E + 1].
///
/// offsets[e] must be in [offsets[e - 1], M + 1), and offsets[0] in [0, M + 1).
struct GroupedInputs {
  MatmulInputs product;
  TensorView offsets;
};

/// Checks the inputs, and returns the shape of the result.
Dims grouped_result_shape(const GroupedInputs& inputs);

/// mx_grouped_matmul for either kind of activations.
void grouped_matmul(const GroupedInputs& inputs, const MutableTensorView& out,
                    const Context& context);

void run_grouped(cpu::Call& call, const GroupedInputs& inputs, const Shape& shape,
                 const MutableTensorView& out);
void run_grouped(cuda::Call& call, const GroupedInputs& inputs, const Shape& shape,
                 const MutableTensorView& out);

/// Checks the inputs, and returns the shapes of the gradients.
GradientShapes grouped_gradient_shapes(const TensorView& grad, const MXTensor& b,
                                       const TensorView& offsets);

void run_grouped_backward(cpu::Call& call, const TensorView& grad, const MXTensor& b,
                          const TensorView& offsets, const Shape& shape,
                          const MatmulGradients& out);
void run_grouped_backward(cuda::Call& call, const TensorView& grad, const MXTensor& b,
                          const TensorView& offsets, const Shape& shape,
                          const MatmulGradients& out);

// The references take valid offsets.

Array<Sum> grouped_reference(const GroupedInputs& inputs);
ReferenceGradients grouped_backward_reference(const TensorView& grad, const MXTensor& b,
                                              const TensorView& offsets);

}  // namespace tilewright::mx
