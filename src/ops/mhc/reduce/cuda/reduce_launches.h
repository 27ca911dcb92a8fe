// Launches mhc_reduce and its backward pass on tensors that are staged already. These are also
// steps of mhc_pre and of its backward pass.
#pragma once

#include "cuda/call.h"
#include "ops/mhc/reduce/cuda/reduce_cuda_kernels.h"
#include "ops/mhc/reduce/reduce.h"

namespace tilewright::mhc::on_cuda {

ReduceArgs reduce_args(const ReduceInputs& inputs, const MutableTensorView& out);
void launch_reduce(const cuda::Call& call, const ReduceInputs& inputs,
                   const MutableTensorView& out);

/// `out.x` may be absent, and then `h_pre` may be absent too.
void launch_reduce_backward(cuda::Call& call, const TensorView& grad, const ReduceInputs& inputs,
                            const MhcReduceGradients& out);

/// Takes scratch memory for a float32 tensor [..., n], with one value for each stream of `x`.
MutableTensorView take_gates(Scratch& scratch, const TensorView& x);

/// Takes scratch memory for the partial sums of `out`, whose last axis is a row.
SplitSums split_sums(Scratch& scratch, const MutableTensorView& out, int64_t splits);
void launch_add_splits(const cuda::Call& call, const SplitSums& sums);

}  // namespace tilewright::mhc::on_cuda
