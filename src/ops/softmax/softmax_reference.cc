// The specification of softmax_grad_front, softmax_grad and their backward passes.
#include "ops/softmax/softmax_grad_backward.h"

namespace tilewright::softmax {

Array<Sum> reference(Result result, const TensorView& dy_view, const TensorView& y_view, int dim) {
  const int axis = dim < 0 ? dim + dy_view.rank() : dim;
  const int64_t outer = product(slice(dy_view.shape, 0, axis));
  const int64_t length = dy_view.shape[axis];
  const int64_t inner = product(slice(dy_view.shape, axis + 1, dy_view.rank()));
  const Array<double> dy = to_doubles(dy_view);
  const Array<double> y = to_doubles(y_view);

  Array<Sum> z(outer * inner);
  Array<Sum> dx(result == Result::gradient ? dy.size() : 0);
  for (int64_t row = 0; row < z.size(); ++row) {
    const auto at = [&](int64_t c) {
      return (((row / inner * length) + c) * inner) + (row % inner);
    };
    for (int64_t c = 0; c < length; ++c) z[row].add(dy[at(c)] * y[at(c)]);
    if (result == Result::front) continue;
    for (int64_t c = 0; c < length; ++c) {
      Sum difference = z[row].times(-1);
      difference.add(dy[at(c)]);
      dx[at(c)] = difference.times(y[at(c)]);
    }
  }
  return result == Result::front ? z : dx;
}

ReferenceGradients backward_reference(const BackwardInputs& inputs) {
  const int axis = inputs.axis();
  const int64_t length = inputs.dy.shape[axis];
  const int64_t inner = product(slice(inputs.dy.shape, axis + 1, inputs.dy.rank()));
  const Array<double> grad = to_doubles(inputs.grad);
  const Array<double> dy = to_doubles(inputs.dy);
  const Array<double> y = to_doubles(inputs.y);
  const auto sum_of = [&](int64_t i) { return (i / (length * inner) * inner) + (i % inner); };

  ReferenceGradients out{Array<Sum>(dy.size()), Array<Sum>(dy.size())};
  if (inputs.result == Result::front) {
    for (int64_t i = 0; i < dy.size(); ++i) {
      out.dy[i].add(grad[sum_of(i)] * y[i]);
      out.y[i].add(grad[sum_of(i)] * dy[i]);
    }
    return out;
  }
  out.dy = reference(Result::gradient, inputs.grad, inputs.y, axis);
  const Array<Sum> s = reference(Result::front, inputs.grad, inputs.y, axis);
  const Array<Sum> z = reference(Result::front, inputs.dy, inputs.y, axis);
  for (int64_t i = 0; i < dy.size(); ++i) {
    const Sum through_z = z[sum_of(i)].times(-grad[i]);
    const Sum through_s = s[sum_of(i)].times(-dy[i]);
    out.y[i] = {through_z.value + through_s.value, through_z.magnitude + through_s.magnitude};
    out.y[i].add(grad[i] * dy[i]);
  }
  return out;
}

}  // namespace tilewright::softmax
