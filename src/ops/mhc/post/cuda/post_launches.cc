// Launches the kernels of mhc_post.
#include "ops/mhc/post/cuda/post_launches.h"

#include "ops/mhc/cuda/stream_rows.h"
#include "ops/mhc/post/cuda/post_cuda_plan.h"

namespace tilewright::mhc::on_cuda {

PostInputs staged(Staging& call, const PostInputs& inputs) {
  return {call.input(inputs.x, 1),
          inputs.h_res ? std::optional(call.input(*inputs.h_res, 2)) : std::nullopt,
          call.input(inputs.h_out, 1), call.input(inputs.h_post, 1)};
}

PostArgs post_args(const PostInputs& inputs, const MutableTensorView& out) {
  const Shape shape = inputs.shape();
  const int axes = inputs.token_axes();
  return {
      .x = {inputs.x, axes},
      .h_res = inputs.h_res ? cuda::Rows(*inputs.h_res, axes) : cuda::Rows(),
      .h_out = {inputs.h_out, axes},
      .h_post = {inputs.h_post, axes},
      .out = {out, axes},
      .x_stride = inputs.x.strides[axes],
      .out_stride = out.strides[axes],
      .tokens = shape.tokens,
      .streams = shape.streams,
      .packs = 0,
  };
}

void launch_post(const cuda::Call& call, const PostInputs& inputs, const MutableTensorView& out) {
  const Shape shape = inputs.shape();
  const bool vectors = are_vectors({inputs.x, inputs.h_out, out});
  const CudaPostPlan plan = make_cuda_post_plan(shape, out.dtype, vectors);
  PostArgs args = post_args(inputs, out);
  args.packs = shape.width / plan.pack;
  call.launch(plan.launch,
              inputs.h_res ? post_kernel(out.dtype, vectors, shape.streams)
                           : identity_kernel(out.dtype, vectors),
              args);
}

}  // namespace tilewright::mhc::on_cuda
