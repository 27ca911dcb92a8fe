// The arguments of the GPU kernel for the backward passes of softmax_grad_front and softmax_grad.
#pragma once

#include "cuda/rows.h"

namespace tilewright::softmax::on_cuda {

/// The rows of a `StagedBackward`. A thread takes one pack, or one element of a head or a tail.
struct BackwardArgs {
  cuda::Rows grad;
  cuda::Rows dy;
  cuda::Rows y;
  cuda::Rows s;
  cuda::Rows z;
  cuda::Rows out_dy;
  cuda::Rows out_y;
  int64_t rows;
  int64_t cols;
  cuda::Divisor row_threads;
  bool front;
  bool one_sum_a_row;
};

/// With `vectors`, all tensors but the sums must be in step. See peeling.h.
cuda::Kernel<BackwardArgs> backward_kernel(DType dtype, bool vectors);

}  // namespace tilewright::softmax::on_cuda
