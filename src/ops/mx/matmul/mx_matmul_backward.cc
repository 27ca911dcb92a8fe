#include "core/build.h"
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
  std::vector<Argument> inputs{{"grad", grad}};
  mx::list_parts(inputs, TILEWRIGHT_PARTS_OF("b"), b);
  MatmulGradients wanted = out;
  if (!mx::check_gradients(check, {"out.a", wanted.a, shapes.a},
                           {"out.bias", wanted.bias, shapes.bias}, inputs)) {
    return;
  }

  const int last = grad.rank() - 1;
  const mx::Shape shape{product(slice(grad.shape, 0, last)), grad.shape[last], shapes.a[last]};
  if constexpr (has_cuda) {
    if (is_gpu(grad.device)) return mx::backward_on_cuda(grad, b, shape, wanted, context);
  }
  mx::backward_on_cpu(grad, b, shape, wanted, context);
}

}  // namespace tilewright
