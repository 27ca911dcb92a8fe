#include "cuda/call.h"
#include "ops/mhc/cuda/kernels.h"
#include "ops/mhc/cuda/plan.h"

namespace tilewright::mhc {

void run_on_cuda(const Inputs& inputs, const MutableTensorView& out_view, const Context& context) {
  cuda::Call call(op_name, out_view.device, context);
  const Shape shape = inputs.shape();
  const int axes = inputs.token_axes();
  const TensorView x = call.input(inputs.x, 1);
  const bool overwrites_x =
      x.data == out_view.data && inputs.h_res && !make_cuda_plan(shape, x.dtype).holds_streams;
  const Output out = overwrites_x ? call.separate_output(out_view) : call.output(out_view, 1);

  PostArgs args{
      .x = {x, axes},
      .h_res = inputs.h_res ? cuda::Rows(call.input(*inputs.h_res, 2), axes) : cuda::Rows(),
      .h_out = {call.input(inputs.h_out, 1), axes},
      .h_post = {call.input(inputs.h_post, 1), axes},
      .out = {out.view, axes},
      .x_stride = x.strides[axes],
      .out_stride = out.view.strides[axes],
      .tokens = shape.tokens,
      .streams = shape.streams,
      .packs = 0,
  };
  const bool aligned = cuda::Rows(x, axes + 1).is_aligned() && args.h_out.is_aligned() &&
                       cuda::Rows(out.view, axes + 1).is_aligned();
  const CudaPlan plan = make_cuda_plan(shape, x.dtype, aligned);
  args.packs = shape.width / plan.pack;
  const bool vectors = plan.pack > 1;
  call.launch(plan.launch,
              inputs.h_res ? post_kernel(x.dtype, vectors, shape.streams)
                           : identity_kernel(x.dtype, vectors),
              args);
  call.finish(out);
}

}  // namespace tilewright::mhc
