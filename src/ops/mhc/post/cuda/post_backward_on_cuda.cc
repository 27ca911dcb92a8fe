// Carries out mhc_post_backward on a GPU.
#include "ops/mhc/post/post_backward.h"

#include "cuda/call.h"
#include "ops/mhc/post/cuda/post_backward_cuda_kernels.h"
#include "ops/mhc/post/cuda/post_cuda_plan.h"

namespace tilewright::mhc {

using namespace on_cuda;

void run_backward(cuda::Call& call, const TensorView& grad, const PostInputs& inputs,
                  const MhcPostGradients& out) {
  const Shape shape = inputs.shape();
  const int axes = inputs.token_axes();
  const StagedPostBackward staged(call, grad, inputs, out);
  const auto is_aligned = [](const TensorView& view) {
    return cuda::Rows(view, view.rank() - 1).is_aligned();
  };
  const bool aligned = is_aligned(staged.grad) && is_aligned(staged.x) &&
                       is_aligned(staged.h_out) && is_aligned(staged.out_x) &&
                       is_aligned(staged.out_h_out);
  const CudaPostBackwardPlan plan =
      make_cuda_post_backward_plan(shape, grad.dtype, !inputs.h_res, aligned);

  const PostBackwardArgs args{
      .grad = {staged.grad, axes},
      .x = {staged.x, axes},
      .h_res = {staged.h_res, axes},
      .h_out = {staged.h_out, axes},
      .h_post = {staged.h_post, axes},
      .out_x = {staged.out_x, axes},
      .out_h_res = {staged.out_h_res, axes},
      .out_h_out = {staged.out_h_out, axes},
      .out_h_post = {staged.out_h_post, axes},
      .grad_stride = staged.grad.strides[axes],
      .x_stride = staged.x.strides[axes],
      .out_x_stride = staged.out_x.strides[axes],
      .tokens = shape.tokens,
      .width = shape.width,
      .streams = shape.streams,
      .first_weighted = inputs.h_res ? 0 : shape.streams,
      .splits = plan.splits,
      .by_splits = plan.splits,
      .by_sources = shape.streams + 1,
      .by_weights = plan.weights,
      .partials = plan.splits > 1 && plan.weights > 0
                      ? call.scratch().take<float>(shape.tokens * plan.splits, plan.weights)
                      : nullptr,
  };
  call.launch(plan.columns,
              plan.holds_streams ? held_backward_kernel(grad.dtype, shape.streams, !inputs.h_res)
                                 : source_backward_kernel(grad.dtype, plan.packing),
              args);
  call.launch(plan.merge, merge_splits_kernel(), args);
}

}  // namespace tilewright::mhc
