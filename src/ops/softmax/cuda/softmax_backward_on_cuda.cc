// Carries out the backward passes of softmax_grad_front and softmax_grad on a GPU.
#include "ops/softmax/softmax_grad_backward.h"

#include "cuda/call.h"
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
      .packs = 0,
      .front = staged.result == Result::front,
      .one_sum_a_row = staged.one_sum_a_row,
  };
  const bool aligned = args.grad.is_aligned() && args.dy.is_aligned() && args.y.is_aligned() &&
                       args.out_dy.is_aligned() && args.out_y.is_aligned();
  const int pack = aligned ? cuda::pack_size(staged.dy.dtype, cols) : 1;
  args.packs = cols / pack;
  call.launch(cuda::per_thread("apply_backward", args.rows * args.packs.value),
              backward_kernel(staged.dy.dtype, pack > 1), args);
}

}  // namespace tilewright::softmax
