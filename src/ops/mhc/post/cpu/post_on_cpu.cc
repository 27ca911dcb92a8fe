#include "ops/mhc/post/cpu/post_tiles.h"

#include "ops/mhc/post/post_plan.h"

namespace tilewright::mhc {
namespace {

Operands operands_of(cpu::Call& call, const Inputs& inputs, const MutableTensorView& out,
                     bool streaming, int64_t piece) {
  // About 1 KiB, and never a sliver at the end.
  const int64_t strips = std::max<int64_t>(piece * size_of(out.dtype) / 1024, 1);
  const int axes = inputs.token_axes();
  const TensorView x = call.input(inputs.x, 1);

  // In shorter or uneven streams, the partial cache lines cost more than streaming saves.
  const bool whole_lines = x.shape[axes + 1] * size_of(x.dtype) >= 2048 &&
                           out.strides[axes] * size_of(x.dtype) % 64 == 0;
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
      .streaming = streaming && whole_lines && out.data != x.data,
      .strip = round_up(ceil_div(piece, strips), 32),
  };
}

}  // namespace

PostTiles::PostTiles(cpu::Call& call, const Inputs& inputs, const MutableTensorView& out,
                     bool streaming, int64_t piece, int64_t workers)
    : kernels_(call.kernels<Kernels>()),
      operands_(operands_of(call, inputs, out, streaming, piece)),
      buffers_(call.worker_buffers<std::byte>(
          2 * operands_.streams * operands_.strip * size_of(out.dtype), workers)) {}

void run_on_cpu(const Inputs& inputs, const MutableTensorView& out_view, const Context& context) {
  cpu::Call call(context);
  const Shape shape = inputs.shape();
  const Output out = call.output(out_view, 1);

  Hardware hardware = call.hardware(2 * byte_count(inputs.x));
  hardware.fast_memory =
      std::max(hardware.fast_memory, column_bytes(shape, inputs.x.dtype));  // any n works
  const RowPlan plan = make_plan(shape, inputs.x.dtype, hardware);
  const PostTiles post(call, inputs, out.view, call.should_stream(out), plan.piece,
                       plan.split.workers);
  cpu::for_each_tile(plan, [&](int64_t worker, Tile tile) { post.run(worker, tile); });
  call.finish(out);
}

}  // namespace tilewright::mhc
