// Launches the kernels of mhc_reduce and of its backward pass.
#include "ops/mhc/reduce/cuda/reduce_launches.h"

#include "ops/mhc/reduce/cuda/reduce_cuda_plan.h"

namespace tilewright::mhc::on_cuda {

MutableTensorView take_gates(Scratch& scratch, const TensorView& x) {
  const Shape shape = shape_of(x);
  return {scratch.take<float>(shape.tokens, shape.streams), DType::float32,
          per_token(x, {shape.streams}), x.device};
}

SplitSums split_sums(Scratch& scratch, const MutableTensorView& out, int64_t splits) {
  const int axes = out.rank() - 1;
  const int64_t count = element_count(out);
  return {.out = {out, axes},
          .partials = splits > 1 ? scratch.take<float>(splits, count) : nullptr,
          .splits = splits,
          .rows = count > 0 ? count / out.shape[axes] : 0,
          .cols = out.shape[axes]};
}

void launch_add_splits(const cuda::Call& call, const SplitSums& sums) {
  if (sums.splits == 1) return;
  call.launch(cuda::per_thread("add_splits", sums.rows * sums.cols.value), add_splits_kernel(),
              sums);
}

ReduceArgs reduce_args(const ReduceInputs& inputs, const MutableTensorView& out) {
  const Shape shape = shape_of(inputs.x);
  const int axes = inputs.x.rank() - 2;
  return {.x = {inputs.x, axes},
          .h_pre = {inputs.h_pre, axes},
          .out = {out, axes},
          .tokens = shape.tokens,
          .streams = shape.streams,
          .width = shape.width,
          .packs = vectors_in(shape.width, inputs.x.dtype)};
}

void launch_reduce(const cuda::Call& call, const ReduceInputs& inputs,
                   const MutableTensorView& out) {
  call.launch(reduce_launch(shape_of(inputs.x), out.dtype),
              reduce_kernel(out.dtype, are_vectors({inputs.x, out})), reduce_args(inputs, out));
}

void launch_reduce_backward(cuda::Call& call, const TensorView& grad, const ReduceInputs& inputs,
                            const MhcReduceGradients& out) {
  const Shape shape = shape_of(inputs.x);
  const int axes = inputs.x.rank() - 2;
  const ColumnSplits plan = split_columns(shape.tokens, vectors_in(shape.width, grad.dtype));
  const SplitSums dots = split_sums(call.scratch(), out.h_pre, plan.splits);
  call.launch({"reduce_backward", shape.tokens * plan.splits, plan.threads},
              reduce_backward_kernel(grad.dtype, are_vectors({grad, inputs.x, out.x})),
              {.grad = {grad, axes},
               .x = {inputs.x, axes},
               .h_pre = {inputs.h_pre, axes},
               .out_x = {out.x, axes},
               .out_h_pre = dots,
               .streams = shape.streams,
               .width = shape.width,
               .by_splits = plan.splits});
  launch_add_splits(call, dots);
}

}  // namespace tilewright::mhc::on_cuda
