// Stages the inputs of mhc_post, and lays out its workers' buffers.
#include "ops/mhc/post/cpu/post_tiles.h"

namespace tilewright::mhc::on_cpu {
namespace {

PostOperands operands_of(cpu::Call& call, const PostInputs& inputs, const MutableTensorView& out,
                         bool streaming, int64_t piece) {
  // Strips are about 1 KiB and of equal width, so that a piece does not end in a sliver.
  const int64_t strips = std::max<int64_t>(piece * size_of(out.dtype) / 1024, 1);
  const int axes = inputs.token_axes();
  const TensorView x = call.input(inputs.x, 1);

  return {
      .dtype = x.dtype,
      .streams = x.shape[axes],
      .x = Rows(x, axes),
      .x_stride = x.strides[axes],
      .h_res = inputs.h_res ? Rows(call.input(*inputs.h_res, 2), axes) : Rows(),
      .identity = !inputs.h_res,
      .h_out = Rows(call.input(inputs.h_out, 1), axes),
      .h_post = Rows(call.input(inputs.h_post, 1), axes),
      .out = MutableRows(out, axes),
      .out_stride = out.strides[axes],
      .streaming = streaming,
      .strip = round_up(ceil_div(piece, strips), 32),
  };
}

}  // namespace

PostTiles::PostTiles(cpu::Call& call, const PostInputs& inputs, const MutableTensorView& out,
                     bool streaming, int64_t piece, int64_t workers)
    : kernels_(call.kernels<PostKernels>()),
      operands_(operands_of(call, inputs, out, streaming, piece)),
      buffers_(call.worker_buffers<std::byte>(
          2 * operands_.streams * operands_.strip * size_of(out.dtype), workers)) {}

}  // namespace tilewright::mhc::on_cpu
