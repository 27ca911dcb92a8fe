#include "ops/dispatch.h"
#include "ops/mx/matmul/grouped_matmul.h"
#include "ops/mx/matmul/product_checks.h"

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

/// Returns the shape of the result.
Dims check_inputs(Checks& check, const GroupedInputs& inputs) {
  const Dims a = check_activations(check, inputs.product.a);
  if (a.size() != 2) check.fail("a must have shape [M, K], got ", a);
  const Dims b = check_weights(check, inputs.product, /*grouped=*/true);
  check_offsets(check, inputs.offsets, b);
  return {a[0], b[1]};
}

GradientShapes check_inputs(Checks& check, const TensorView& grad, const MXTensor& b,
                            const TensorView& offsets) {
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

}  // namespace

Dims grouped_result_shape(const GroupedInputs& inputs) {
  Checks check(grouped_name);
  return check_inputs(check, inputs);
}

GradientShapes grouped_gradient_shapes(const TensorView& grad, const MXTensor& b,
                                       const TensorView& offsets) {
  Checks check(grouped_backward_name);
  return check_inputs(check, grad, b, offsets);
}

void grouped_matmul(const GroupedInputs& inputs, const MutableTensorView& out,
                    const Context& context) {
  Checks check(grouped_name);
  check_result(check, inputs.product, check_inputs(check, inputs), out);
  check.separate({"out", out}, {"offsets", inputs.offsets});
  if (element_count(out) == 0) return;

  const Shape shape{out.shape[0], out.shape[1], logical_shape(inputs.product.b)[2]};
  dispatch(grouped_name, out.device, context,
           [&](auto& call) { run_grouped(call, inputs, shape, out); });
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
  Checks check(mx::grouped_backward_name);
  const mx::GradientShapes shapes = mx::check_inputs(check, grad, b, offsets);
  std::vector<OptionalArgument> inputs{{"grad", grad}, {"offsets", offsets}};
  mx::list_parts(inputs, TILEWRIGHT_PARTS_OF("b"), b);
  check.results({{"out.a", out.a, floats, shapes.a}, {"out.bias", out.bias, floats, shapes.bias}},
                inputs);
  const MatmulGradients wanted{mx::unless_empty(out.a), mx::unless_empty(out.bias)};
  if (!wanted.a && !wanted.bias) return;

  const mx::Shape shape{grad.shape[0], grad.shape[1], shapes.a[1]};
  dispatch(mx::grouped_backward_name, grad.device, context,
           [&](auto& call) { mx::run_grouped_backward(call, grad, b, offsets, shape, wanted); });
}

}  // namespace tilewright
