#include "ops/dispatch.h"
#include "ops/mx/matmul/product_checks.h"

namespace tilewright {
namespace mx {
namespace {

GradientShapes check_inputs(Checks& check, const TensorView& grad, const MXTensor& b) {
  check.tensor({"grad", grad}, floats);
  check.min_rank({"grad", grad}, 1, "[..., N]");
  const Dims weights = check_tensor(check, TILEWRIGHT_PARTS_OF("b"), b);
  const int64_t n = grad.shape[grad.rank() - 1];
  if (weights.size() != 2 || weights[0] != n) {
    check.fail("b must have shape [", n, ", K] to match grad ", grad.shape, ", got ", weights);
  }
  return {narrowed(grad, weights[1]).shape, {n}};
}

}  // namespace

GradientShapes gradient_shapes(const TensorView& grad, const MXTensor& b) {
  Checks check(backward_name);
  return check_inputs(check, grad, b);
}

}  // namespace mx

void mx_matmul_backward(const TensorView& grad, const MXTensor& b, const MatmulGradients& out,
                        const Context& context) {
  Checks check(mx::backward_name);
  const mx::GradientShapes shapes = mx::check_inputs(check, grad, b);
  std::vector<OptionalArgument> inputs{{"grad", grad}};
  mx::list_parts(inputs, TILEWRIGHT_PARTS_OF("b"), b);
  check.results({{"out.a", out.a, floats, shapes.a}, {"out.bias", out.bias, floats, shapes.bias}},
                inputs);
  const MatmulGradients wanted{mx::unless_empty(out.a), mx::unless_empty(out.bias)};
  if (!wanted.a && !wanted.bias) return;

  const int last = grad.rank() - 1;
  const mx::Shape shape{product(slice(grad.shape, 0, last)), grad.shape[last], shapes.a[last]};
  dispatch(mx::backward_name, grad.device, context,
           [&](auto& call) { mx::run_backward(call, grad, b, shape, wanted); });
}

}  // namespace tilewright
