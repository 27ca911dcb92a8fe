// The CPU kernel for the backward passes of softmax_grad_front and softmax_grad. The sums s and z
// arrive ready (see `StagedBackward`), so the work is elementwise.
#include "ops/softmax/cpu/softmax_backward_kernels.h"

#include "cpu/simd/simd.h"

namespace tilewright::softmax::on_cpu {
namespace {

using namespace simd;

/// Where a row of a tile starts in each operand.
template <class T>
struct Row {
  const T* grad;
  const T* dy;
  const T* y;
  const float* s;
  const float* z;
  bool front;
  bool one_sum;
};

/// Writes one row of the gradient of y if `to_y`, and of dy otherwise.
template <class T>
[[gnu::flatten, gnu::noinline]] void write_gradient(Row<T> row, bool to_y, T* out, int64_t length,
                                                    bool streaming) {
  const T* other = to_y ? row.dy : row.y;
  const auto compute = [&](int64_t at, auto count) {
    const auto sums = [&](const float* first) {
      return row.one_sum ? splat_pack(load_vector<float>(first))
                         : load<Order::natural>(first + at, count);
    };
    const Pack s = sums(row.s);
    const Pack factor = load<Order::natural>(other + at, count);
    if (row.front) return s * factor;
    const Pack grad = load<Order::natural>(row.grad + at, count);
    return to_y ? (grad * (factor - sums(row.z))) - (s * factor) : factor * (grad - s);
  };
  // We avoid `write_row`, which would compile `compute` seven times over.
  const bool streams = streaming && reinterpret_cast<std::intptr_t>(out) % cache_line == 0;
  for_each_pack({0, length}, [&](int64_t at, auto count) {
    const Pack values = compute(at, count);
    if (streams && count_of(count) == pack_size) return stream<Order::natural>(out + at, values);
    store<Order::natural>(out + at, values, count);
  });
}

template <class T>
void apply(const BackwardOperands& operands, Tile tile) {
  const int64_t col = tile.cols.begin;
  const int64_t sum_col = operands.one_sum_a_row ? 0 : col;
  for (int64_t r = tile.rows.begin; r < tile.rows.end; ++r) {
    const Row<T> row{operands.grad.at<T>(r) + col,
                     operands.dy.at<T>(r) + col,
                     operands.y.at<T>(r) + col,
                     operands.s.at<float>(r) + sum_col,
                     operands.z.at<float>(r) + sum_col,
                     operands.front,
                     operands.one_sum_a_row};
    const int64_t length = tile.cols.size();
    write_gradient(row, false, operands.out_dy.at<T>(r) + col, length, operands.streaming);
    write_gradient(row, true, operands.out_y.at<T>(r) + col, length, operands.streaming);
  }
}

constexpr BackwardKernels backward_kernels{.apply = TILEWRIGHT_BY_FLOAT_TYPE(apply)};

}  // namespace
}  // namespace tilewright::softmax::on_cpu

TILEWRIGHT_EXPORT_KERNELS(softmax::on_cpu::backward_kernels);
