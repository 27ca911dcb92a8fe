// The backward passes of softmax_grad_front and softmax_grad. Given the sums, both are elementwise.
#pragma once

#include "ops/back_ends.h"
#include "ops/checked.h"
#include "ops/softmax/softmax_grad.h"
#include "tilewright/softmax.h"

namespace tilewright::softmax {

constexpr const char* backward_name(Result result) {
  return result == Result::front ? "softmax_grad_front_backward" : "softmax_grad_backward";
}

struct BackwardInputs {
  Result result;
  TensorView grad;
  TensorView dy;
  TensorView y;
  int dim;

  int axis() const { return dim < 0 ? dim + dy.rank() : dim; }
};

/// Returns the dtype and shape that both gradients must have.
ResultSpec check_inputs(Checks& check, const BackwardInputs& inputs);
void check_results_and_run(const Checked<BackwardInputs>& checked, const SoftmaxGradients& out,
                           const Context& context);

/// Views of one shape, whose rows lie along the last axis without gaps.
struct StagedBackward {
  Result result;
  TensorView grad;  ///< The backward pass of softmax_grad_front does not read it.
  TensorView dy;
  TensorView y;
  TensorView s;  ///< The sums of grad * y, broadcast. For softmax_grad_front, `grad` itself.
  TensorView z;  ///< The sums of dy * y, broadcast. For softmax_grad_front, unused.
  bool one_sum_a_row;
  MutableTensorView out_dy;
  MutableTensorView out_y;
};

void run_backward(cpu::Call& call, const StagedBackward& staged);
void run_backward(cuda::Call& call, const StagedBackward& staged);

struct ReferenceGradients {
  Array<Sum> dy;
  Array<Sum> y;
};

ReferenceGradients backward_reference(const BackwardInputs& inputs);

}  // namespace tilewright::softmax
