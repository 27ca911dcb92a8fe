// The public mx_grouped_matmul and its backward pass: their checks, and the choice of back end.
#include "ops/dispatch.h"
#include "ops/mx/matmul/product_checks.h"
#include "ops/mx/matmul/products_checked.h"

namespace tilewright {
namespace mx {
namespace {

void check_offsets(Checks& check, const TensorView& offsets, const Dims& b) {
  check.tensor({"offsets", offsets}, indices);
  if (offsets.shape != Dims{b[0] + 1}) {
    check.fail("offsets must have shape [", b[0] + 1, "], one more than the groups of b ", b,
               ", got ", offsets.shape);
  }
}

}  // namespace

Dims check_inputs(Checks& check, const GroupedInputs& inputs) {
  const Dims a = check_activations(check, inputs.product.a);
  if (a.size() != 2) check.fail("a must have shape [M, K], got ", a);
  const Dims b = check_weights(check, inputs.product, /*grouped=*/true);
  check_offsets(check, inputs.offsets, b);
  return {a[0], b[1]};
}

GradientShapes check_inputs(Checks& check, const GroupedBackwardInputs& inputs) {
  const auto& [grad, b, offsets] = inputs;
  check.tensor({"grad", grad}, floats);
  if (grad.rank() != 2) check.fail("grad must have shape [M, N], got ", grad.shape);
  const Dims weights = check_tensor(check, TILEWRIGHT_PARTS_OF("b"), b);
  if (weights.size() != 3 || weights[1] != grad.shape[1]) {
    check.fail("b must have shape [E, ", grad.shape[1], ", K] to match grad ", grad.shape, ", got ",
               weights);
  }
  check_offsets(check, offsets, weights);
  return {{grad.shape[0], weights[2]}, slice(weights, 0, 2)};
}

void check_results_and_run(const Checked<GroupedInputs>& checked, const MutableTensorView& out,
                           const Context& context) {
  Checks check = checked.checks();
  const GroupedInputs& inputs = checked.inputs();
  check_result(check, inputs.product, checked.specs(), out);
  check.separate({"out", out}, {"offsets", inputs.offsets});
  if (element_count(out) == 0) return;

  const Shape shape{out.shape[0], out.shape[1], logical_shape(inputs.product.b)[2]};
  dispatch(checked.op(), out.device, context,
           [&](auto& call) { run_grouped(call, inputs, shape, out); });
}

void check_results_and_run(const Checked<GroupedBackwardInputs>& checked,
                           const MatmulGradients& out, const Context& context) {
  Checks check = checked.checks();
  const TensorView& grad = checked.inputs().grad;
  const MXTensor& b = checked.inputs().b;
  const TensorView& offsets = checked.inputs().offsets;
  const GradientShapes& shapes = checked.specs();
  std::vector<OptionalArgument> inputs{{"grad", grad}, {"offsets", offsets}};
  list_parts(inputs, TILEWRIGHT_PARTS_OF("b"), b);
  check.results({{"out.a", out.a, floats, shapes.a}, {"out.bias", out.bias, floats, shapes.bias}},
                inputs);
  const MatmulGradients wanted{unless_empty(out.a), unless_empty(out.bias)};
  if (!wanted.a && !wanted.bias) return;

  const Shape shape{grad.shape[0], grad.shape[1], shapes.a[1]};
  dispatch(checked.op(), grad.device, context,
           [&](auto& call) { run_grouped_backward(call, grad, b, offsets, shape, wanted); });
}

Dims grouped_result_shape(const GroupedInputs& inputs) {
  return Checked(grouped_name, inputs).specs();
}

GradientShapes grouped_gradient_shapes(const TensorView& grad, const MXTensor& b,
                                       const TensorView& offsets) {
  return Checked(grouped_backward_name, GroupedBackwardInputs{grad, b, offsets}).specs();
}

void grouped_matmul(const GroupedInputs& inputs, const MutableTensorView& out,
                    const Context& context) {
  check_results_and_run(Checked(grouped_name, inputs), out, context);
}

}  // namespace mx

void mx_grouped_matmul(const MXTensor& a, const MXTensor& b, const TensorView& offsets,
                       const MutableTensorView& out, const MatmulOptions& options,
                       const Context& context) {
  mx::grouped_matmul({{a, b, options}, offsets}, out, context);
}

void mx_grouped_matmul(const TensorView& a, const MXTensor& b, const TensorView& offsets,
                       const MutableTensorView& out, const MatmulOptions& options,
                       const Context& context) {
  mx::grouped_matmul({{a, b, options}, offsets}, out, context);
}

void mx_grouped_matmul_backward(const TensorView& grad, const MXTensor& b,
                                const TensorView& offsets, const MatmulGradients& out,
                                const Context& context) {
  const Checked checked(mx::grouped_backward_name, mx::GroupedBackwardInputs{grad, b, offsets});
  check_results_and_run(checked, out, context);
}

}  // namespace tilewright
