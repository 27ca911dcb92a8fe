// The public mx_matmul_backward: its checks, and the choice of back end.
#include "ops/dispatch.h"
#include "ops/mx/matmul/product_checks.h"
#include "ops/mx/matmul/products_checked.h"

namespace tilewright {
namespace mx {

GradientShapes check_inputs(Checks& check, const BackwardInputs& inputs) {
  const auto& [grad, b] = inputs;
  check.tensor({"grad", grad}, floats);
  check.min_rank({"grad", grad}, 1, "[..., N]");
  const Dims weights = check_tensor(check, TILEWRIGHT_PARTS_OF("b"), b);
  const int64_t n = grad.shape[grad.rank() - 1];
  if (weights.size() != 2 || weights[0] != n) {
    check.fail("b must have shape [", n, ", K] to match grad ", grad.shape, ", got ", weights);
  }
  return {narrowed(grad, weights[1]).shape, {n}};
}

void check_results_and_run(const Checked<BackwardInputs>& checked, const MatmulGradients& out,
                           const Context& context) {
  Checks check = checked.checks();
  const TensorView& grad = checked.inputs().grad;
  const MXTensor& b = checked.inputs().b;
  const GradientShapes& shapes = checked.specs();
  std::vector<OptionalArgument> inputs{{"grad", grad}};
  list_parts(inputs, TILEWRIGHT_PARTS_OF("b"), b);
  check.results({{"out.a", out.a, floats, shapes.a}, {"out.bias", out.bias, floats, shapes.bias}},
                inputs);
  const MatmulGradients wanted{unless_empty(out.a), unless_empty(out.bias)};
  if (!wanted.a && !wanted.bias) return;

  const int last = grad.rank() - 1;
  const Shape shape{product(slice(grad.shape, 0, last)), grad.shape[last], shapes.a[last]};
  dispatch(checked.op(), grad.device, context,
           [&](auto& call) { run_backward(call, grad, b, shape, wanted); });
}

}  // namespace mx

void mx_matmul_backward(const TensorView& grad, const MXTensor& b, const MatmulGradients& out,
                        const Context& context) {
  check_results_and_run(Checked(mx::backward_name, mx::BackwardInputs{grad, b}), out, context);
}

}  // namespace tilewright
