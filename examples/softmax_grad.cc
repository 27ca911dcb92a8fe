// Softmax's backward pass for two rows, and its first half alone.
#include <tilewright/softmax.h>

#include <array>
#include <cstdio>

namespace tw = tilewright;

int main() {
  const std::array<float, 4> y{0.25F, 0.75F, 0.5F, 0.5F};
  const std::array<float, 4> dy{1, 3, 2, 2};
  const tw::TensorView y_view(y.data(), tw::DType::float32, {2, 2});
  const tw::TensorView dy_view(dy.data(), tw::DType::float32, {2, 2});

  std::array<float, 2> z{};
  tw::softmax_grad_front(dy_view, y_view, {z.data(), tw::DType::float32, {2}});
  std::array<float, 4> dx{};
  tw::softmax_grad(dy_view, y_view, {dx.data(), tw::DType::float32, {2, 2}});

  std::printf("z = [%g, %g]\ndx = [[%g, %g], [%g, %g]]\n", z[0], z[1], dx[0], dx[1], dx[2], dx[3]);
  return z == std::array{2.5F, 2.0F} && dx == std::array{-0.375F, 0.375F, 0.0F, 0.0F} ? 0 : 1;
}
