// The two steps of a call of softmax_grad_front or softmax_grad, as ops/checked.h describes them.
#pragma once

#include "ops/checked.h"
#include "ops/softmax/softmax_grad.h"

namespace tilewright::softmax {

struct Inputs {
  Result result;
  TensorView dy;
  TensorView y;
  int dim;

  /// The summed axis, counted from the front.
  int axis() const { return dim < 0 ? dim + dy.rank() : dim; }
};

ResultSpec check_inputs(Checks& check, const Inputs& inputs);
void check_results_and_run(const Checked<Inputs>& checked, const MutableTensorView& out,
                           const Context& context);

}  // namespace tilewright::softmax
