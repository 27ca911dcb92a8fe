#include "ops/mhc/post/cuda/post_cuda_plan.h"
#include "ops/mhc/reduce/cuda/reduce_launches.h"

namespace tilewright::mhc {

Inputs staged(Staging& call, const Inputs& inputs) {
  return {call.input(inputs.x, 1),
          inputs.h_res ? std::optional(call.input(*inputs.h_res, 2)) : std::nullopt,
          call.input(inputs.h_out, 1), call.input(inputs.h_post, 1)};
}

PostArgs post_args(const Inputs& inputs, const MutableTensorView& out) {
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

void launch_post(const cuda::Call& call, const Inputs& inputs, const MutableTensorView& out) {
  const Shape shape = inputs.shape();
  const bool vectors = are_vectors({inputs.x, inputs.h_out, out});
  const CudaPlan plan = make_cuda_plan(shape, out.dtype, vectors);
  PostArgs args = post_args(inputs, out);
  args.packs = shape.width / plan.pack;
  call.launch(plan.launch,
              inputs.h_res ? post_kernel(out.dtype, vectors, shape.streams)
                           : identity_kernel(out.dtype, vectors),
              args);
}

void run_on_cuda(const Inputs& inputs, const MutableTensorView& out_view, const Context& context) {
  cuda::Call call(op_name, out_view.device, context);
  const Inputs in = staged(call, inputs);
  const bool overwrites_x = in.x.data == out_view.data && in.h_res &&
                            !make_cuda_plan(in.shape(), out_view.dtype).holds_streams;
  const Output out = overwrites_x ? call.separate_output(out_view) : call.output(out_view, 1);
  launch_post(call, in, out.view);
  call.finish(out);
}

}  // namespace tilewright::mhc
