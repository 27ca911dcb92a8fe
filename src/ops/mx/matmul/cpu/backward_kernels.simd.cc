#include "ops/mx/matmul/cpu/backward_kernels.h"

#include "cpu/simd/simd.h"

namespace tilewright::mx {
namespace {

using namespace simd;

/// One pack of columns of `rows` rows.
template <int rows>
[[gnu::flatten, gnu::noinline]] void multiply_rows(const FloatProduct& product, int64_t first_row,
                                                   int64_t col) {
  const float* grad = product.grad + (first_row * product.grad_stride);
  Pack partial[rows] = {};
#pragma GCC unroll 2
  for (int64_t n = 0; n < product.depth; ++n) {
    const Pack weights = load<Order::natural>(product.weights + (n * product.stride) + col);
    TILEWRIGHT_UNROLL
    for (int r = 0; r < rows; ++r) {
      partial[r] = fma(splat_pack(grad[(r * product.grad_stride) + n]), weights, partial[r]);
    }
  }
  TILEWRIGHT_UNROLL
  for (int r = 0; r < rows; ++r) {
    float* sums = product.sums + ((first_row + r) * product.stride) + col;
    store<Order::natural>(sums, load<Order::natural>(sums) + partial[r]);
  }
}

// A pack's columns of the weights stay in the L1 cache while the rows pass.
void multiply(const FloatProduct& product) {
  constexpr int most_rows = registers * 3 / 8;  // three quarters of the registers hold sums
  for (int64_t col = 0; col < product.cols; col += pack_size) {
    int64_t row = 0;
    for (; row + most_rows <= product.rows; row += most_rows) {
      multiply_rows<most_rows>(product, row, col);
    }
    for (; row + 4 <= product.rows; row += 4) multiply_rows<4>(product, row, col);
    for (; row < product.rows; ++row) multiply_rows<1>(product, row, col);
  }
}

constexpr BackwardKernels backward_kernels{.multiply = multiply};

}  // namespace
}  // namespace tilewright::mx

TILEWRIGHT_EXPORT_KERNELS(mx::backward_kernels);
