#include "core/build.h"
#include "ops/mx/backward.h"

namespace tilewright {
namespace mx {
namespace {

GradientShapes check_inputs(Checks& check, const TensorView& grad, const MXTensor& b) {
  check.tensor({"grad", grad}, floats);
  check.min_rank({"grad", grad}, 1, "[..., N]");
  const Dims weights = check_tensor(check, {"b.data", "b.scale", "b.k"}, b);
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
  const auto if_not_empty = [&](const char* name, const std::optional<MutableTensorView>& view,
                                const Dims& shape) -> std::optional<MutableTensorView> {
    if (!view) return std::nullopt;
    const TensorView written = *view;
    check.tensor({name, written}, floats);
    check.shape({name, written}, shape);
    check.writable({name, written}, {{"grad", grad}, {"b.data", b.data}, {"b.scale", b.scale}});
    return element_count(written) > 0 ? view : std::nullopt;
  };
  const MatmulGradients wanted{if_not_empty("out.a", out.a, shapes.a),
                               if_not_empty("out.bias", out.bias, shapes.bias)};
  if (wanted.a && wanted.bias) check.separate({"out.bias", *wanted.bias}, {"out.a", *wanted.a});
  if (!wanted.a && !wanted.bias) return;

  const int last = grad.rank() - 1;
  const mx::Shape shape{product(slice(grad.shape, 0, last)), grad.shape[last], shapes.a[last]};
  if constexpr (has_cuda) {
    if (is_gpu(grad.device)) return mx::backward_on_cuda(grad, b, shape, wanted, context);
  }
  mx::backward_on_cpu(grad, b, shape, wanted, context);
}

}  // namespace tilewright
