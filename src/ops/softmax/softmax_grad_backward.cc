// The public backward passes of softmax_grad_front and softmax_grad: their checks, and the sums
// that the back ends need.
#include "ops/softmax/softmax_grad_backward.h"
#include "ops/dispatch.h"

namespace tilewright {
namespace softmax {
namespace {

/// Broadcasts `sums`, which lack `axis`, along that axis to `shape`.
TensorView spread(const TensorView& sums, const Dims& shape, int axis) {
  const Dims strides =
      joined(appended(slice(sums.strides, 0, axis), 0), slice(sums.strides, axis, sums.rank()));
  return {sums.data, sums.dtype, shape, strides, sums.device};
}

/// Stages the tensors, and computes the sums that the kernels need on the tensors' own device.
StagedBackward stage_backward(Staging& call, const BackwardInputs& inputs,
                              const SoftmaxGradients& out, const Context& context) {
  const int axis = inputs.axis();
  const Dims& shape = inputs.dy.shape;
  StagedBackward staged{};
  staged.result = inputs.result;
  staged.dy = call.input(inputs.dy, 1);
  staged.y = call.input(inputs.y, 1);
  staged.one_sum_a_row = axis == shape.size() - 1;
  staged.out_dy = call.output(out.dy, 1);
  staged.out_y = call.output(out.y, 1);

  if (inputs.result == Result::front) {
    staged.grad = staged.dy;
    staged.s = spread(call.input(inputs.grad, staged.one_sum_a_row ? 0 : 1), shape, axis);
    staged.z = staged.s;
    return staged;
  }
  const auto sums_with_y = [&](const TensorView& factor) {
    const Dims extents = without(shape, axis);
    const MutableTensorView sums(call.scratch().take<float>(product(extents)), DType::float32,
                                 extents, factor.device);
    softmax_grad_front(factor, staged.y, sums, axis, context);
    return spread(sums, shape, axis);
  };
  staged.grad = call.input(inputs.grad, 1);
  staged.s = sums_with_y(staged.grad);
  staged.z = sums_with_y(staged.dy);
  return staged;
}

}  // namespace

ResultSpec check_inputs(Checks& check, const BackwardInputs& inputs) {
  const Argument dy{"dy", inputs.dy};
  const ResultSpec result = check_inputs(check, inputs.result, dy, {"y", inputs.y}, inputs.dim);
  check.tensor({"grad", inputs.grad}, {result.dtype});
  check.shape({"grad", inputs.grad}, result.shape, dy);
  return {dy->dtype, dy->shape};
}

void check_results_and_run(const Checked<BackwardInputs>& checked, const SoftmaxGradients& out,
                           const Context& context) {
  Checks check = checked.checks();
  const BackwardInputs& inputs = checked.inputs();
  const Argument dy{"dy", inputs.dy};
  const TensorView out_dy = out.dy;
  const TensorView out_y = out.y;
  for (const Argument& written : {Argument{"out.dy", out_dy}, Argument{"out.y", out_y}}) {
    check.tensor_like(written, dy);
    check.shape(written, dy->shape, dy);
    check.writable(written, {{"grad", inputs.grad}, dy, {"y", inputs.y}});
  }
  check.separate({"out.y", out_y}, {"out.dy", out_dy});
  if (element_count(out_dy) == 0) return;
  dispatch(checked.op(), dy->device, context,
           [&](auto& call) { run_backward(call, stage_backward(call, inputs, out, context)); });
}

}  // namespace softmax

void softmax_grad_front_backward(const TensorView& grad, const TensorView& dy, const TensorView& y,
                                 const SoftmaxGradients& out, int dim, const Context& context) {
  const softmax::BackwardInputs inputs{softmax::Result::front, grad, dy, y, dim};
  check_results_and_run(Checked(backward_name(inputs.result), inputs), out, context);
}

void softmax_grad_backward(const TensorView& grad, const TensorView& dy, const TensorView& y,
                           const SoftmaxGradients& out, int dim, const Context& context) {
  const softmax::BackwardInputs inputs{softmax::Result::gradient, grad, dy, y, dim};
  check_results_and_run(Checked(backward_name(inputs.result), inputs), out, context);
}

}  // namespace tilewright
