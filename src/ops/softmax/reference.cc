#include "ops/softmax/softmax.h"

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

}  // namespace tilewright::softmax
