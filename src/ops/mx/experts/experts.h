// mx_experts and its backward pass, between the public functions and the back ends.
//
// A back end gets checked arguments with any strides, and checks the values of `index`, since it
// alone can read them. Every output that it is given has elements, but any other size may be zero.
#pragma once

#include "ops/back_ends.h"
#include "ops/mx/matmul/grouped_matmul.h"

namespace tilewright::mx {

inline constexpr const char* experts_name = "mx_experts";
inline constexpr const char* experts_backward_name = "mx_experts_backward";

/// x is [..., H], and index and weight are [..., slots], with the same leading axes.
struct ExpertsInputs {
  TensorView x;
  TensorView index;
  TensorView weight;
  MXExperts experts;
  Precision precision = Precision::exact;
};

struct ExpertsShape {
  int64_t tokens;  ///< The product of all the leading axes.
  int64_t slots;
  int64_t width;  ///< H
  int64_t inner;  ///< I
  Range held;     ///< The experts that the tensors hold.
  int64_t total_experts;
};

/// Checks the inputs of `op`, which is the forward or the backward pass.
ExpertsShape experts_shape(const char* op, const ExpertsInputs& inputs);

void run_experts(cpu::Call& call, const ExpertsInputs& inputs, const ExpertsShape& shape,
                 const MutableTensorView& out);
void run_experts(cuda::Call& call, const ExpertsInputs& inputs, const ExpertsShape& shape,
                 const MutableTensorView& out);

/// For each slot whose expert is held, with back = grad[t] down[e]:
///
///     out.weight[t, s] = back . hidden + grad[t] . down_bias[e]
///     out.x[t] += weight[t, s] * ((back * by_gate) gate[e] + (back * by_up) up[e])
///
/// Any other slot's weight has the gradient zero. What enters a product may be rounded to x's
/// dtype.
void run_experts_backward(cpu::Call& call, const TensorView& grad, const ExpertsInputs& inputs,
                          const ExpertsShape& shape, const ExpertGradients& out);
void run_experts_backward(cuda::Call& call, const TensorView& grad, const ExpertsInputs& inputs,
                          const ExpertsShape& shape, const ExpertGradients& out);

// The references take valid indices. Their magnitudes also carry the errors of the earlier steps,
// rounding to x's dtype included, so 2^-22 of one still bounds a kernel's error.

struct ReferenceExpertGradients {
  Array<Sum> x;
  Array<Sum> weight;
};

Array<Sum> experts_reference(const ExpertsInputs& inputs);
ReferenceExpertGradients experts_backward_reference(const TensorView& grad,
                                                    const ExpertsInputs& inputs);

}  // namespace tilewright::mx
