// The arguments of the GPU kernel for the backward passes of softmax_grad_front and softmax_grad.
#pragma once

#include "cuda/rows.h"

namespace tilewright::softmax::on_cuda {

/// The rows of a `StagedBackward`. A thread takes one pack.
struct BackwardArgs {
  cuda::Rows grad;
  cuda::Rows dy;
  cuda::Rows y;
  cuda::Rows s;
  cuda::Rows z;
  cuda::Rows out_dy;
  cuda::Rows out_y;
  int64_t rows;
  cuda::Divisor packs;  ///< The number of packs in a row.
  bool front;
  bool one_sum_a_row;
};

cuda::Kernel<BackwardArgs> backward_kernel(DType dtype, bool vectors);

}  // namespace tilewright::softmax::on_cuda
