// The GPU kernel for the backward passes of softmax_grad_front and softmax_grad. The sums s and z
// arrive ready (see `StagedBackward`), so the work is elementwise.
#include "ops/softmax/cuda/softmax_backward_cuda_kernels.h"

#include "ops/softmax/cuda/row_tile.cuh"

namespace tilewright::softmax::on_cuda {
namespace {

using namespace cuda;

template <class P>
__device__ void write_pack(const BackwardArgs& args, int64_t row, int64_t col) {
  using T = typename P::Element;
  const int sum_step = args.one_sum_a_row ? 0 : 1;
  const float* s = row_at<const float>(args.s, row) + (col * sum_step);
  const float* z = row_at<const float>(args.z, row) + (col * sum_step);
  const T* grad_at = row_at<const T>(args.grad, row) + col;
  const T* dy_at = row_at<const T>(args.dy, row) + col;
  const T* y_at = row_at<const T>(args.y, row) + col;

  float grad[P::size];
  float dy[P::size];
  float y[P::size];
  P::load(grad_at).unpack(grad);
  P::load(dy_at).unpack(dy);
  P::load(y_at).unpack(y);

  float out_dy[P::size];
  float out_y[P::size];
#pragma unroll
  for (int e = 0; e < P::size; ++e) {
    const float sum = s[e * sum_step];
    out_dy[e] = y[e] * (args.front ? sum : grad[e] - sum);
    out_y[e] = args.front ? sum * dy[e] : (grad[e] * (dy[e] - z[e * sum_step])) - (sum * dy[e]);
  }
  P::store(row_at<T>(args.out_dy, row) + col, out_dy);
  P::store(row_at<T>(args.out_y, row) + col, out_y);
}

/// A row's first threads take its packs, and the next ones the elements of its head and its tail.
template <class P>
__global__ void __launch_bounds__(256) apply_backward(const __grid_constant__ BackwardArgs args) {
  using T = typename P::Element;
  const auto [row, place] = divide(thread_number(), args.row_threads);
  if (row >= args.rows) return;
  const int head = head_of<P>(row_at<const T>(args.y, row));
  const int64_t packs = (args.cols - head) / P::size;
  if (place < packs) return write_pack<P>(args, row, head + (place * P::size));
  if constexpr (P::size > 1) {
    const int64_t spare = place - packs;
    const int64_t col = spare < head ? spare : (packs * P::size) + spare;
    if (col < args.cols) write_pack<Pack<T, 1>>(args, row, col);
  }
}

}  // namespace

Kernel<BackwardArgs> backward_kernel(DType dtype, bool vectors) {
  return with_pack(dtype, vectors, [&]<class P>() { return entry<apply_backward<P>>(); });
}

}  // namespace tilewright::softmax::on_cuda
