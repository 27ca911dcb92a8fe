// Carries out the backward passes of softmax_grad_front and softmax_grad on a GPU.
#include "ops/softmax/softmax_grad_backward.h"

#include "cuda/call.h"
#include "ops/softmax/cuda/peeling.h"
#include "ops/softmax/cuda/softmax_backward_cuda_kernels.h"

namespace tilewright::softmax {

using namespace on_cuda;

void run_backward(cuda::Call& call, const StagedBackward& staged) {
  const int last = staged.dy.rank() - 1;
  const int64_t cols = staged.dy.shape[last];
  BackwardArgs args{
      .grad = {staged.grad, last},
      .dy = {staged.dy, last},
      .y = {staged.y, last},
      .s = {staged.s, last},
      .z = {staged.z, last},
      .out_dy = {staged.out_dy, last},
      .out_y = {staged.out_y, last},
      .rows = element_count(staged.dy) / cols,
      .cols = cols,
      .row_threads = 0,
      .front = staged.result == Result::front,
      .one_sum_a_row = staged.one_sum_a_row,
  };
  const DType dtype = staged.y.dtype;
  const bool in_step = are_in_step(staged.y, staged.grad) && are_in_step(staged.y, staged.dy) &&
                       are_in_step(staged.y, staged.out_dy) && are_in_step(staged.y, staged.out_y);
  const bool peels = !args.y.is_aligned() || cuda::pack_size(dtype, cols) == 1;
  int pack = 1;
  if (in_step) pack = peels ? peeled_pack_size(dtype, cols) : cuda::pack_size(dtype, cols);
  args.row_threads = (cols / pack) + (peels ? 2 * (pack - 1) : 0);
  call.launch(cuda::per_thread("apply_backward", args.rows * args.row_threads.value),
              backward_kernel(dtype, pack > 1), args);
}

}  // namespace tilewright::softmax
