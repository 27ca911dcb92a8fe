#include "cpu/call.h"
#include "ops/mhc/cpu/kernels.h"
#include "ops/mhc/plan.h"

namespace tilewright::mhc {

void run_on_cpu(const Inputs& inputs, const MutableTensorView& out_view, const Context& context) {
  cpu::Call call(context);
  const Shape shape = inputs.shape();
  const int axes = inputs.token_axes();
  const TensorView x = call.input(inputs.x, 1);
  const Output out = call.output(out_view, 1);

  Hardware hardware = call.hardware(2 * byte_count(x));
  hardware.fast_memory =
      std::max(hardware.fast_memory, column_bytes(shape, x.dtype));  // any n works
  const RowPlan plan = make_plan(shape, x.dtype, hardware);

  constexpr int64_t strip_bytes = 1024;
  const Operands operands{
      .dtype = x.dtype,
      .streams = shape.streams,
      .x = Rows(x, axes),
      .x_stride = x.strides[axes],
      .h_res = inputs.h_res ? Rows(call.input(*inputs.h_res, 2), axes) : Rows(),
      .identity = !inputs.h_res,
      .h_out = Rows(call.input(inputs.h_out, 1), axes),
      .h_post = Rows(call.input(inputs.h_post, 1), axes),
      .out = MutableRows(out.view, axes),
      .out_stride = out.view.strides[axes],
      .streaming = call.should_stream(out) && out.view.data != x.data,
      .strip = std::min(plan.piece, strip_bytes / size_of(x.dtype)),
  };
  const auto buffers = call.worker_buffers<std::byte>(
      2 * shape.streams * operands.strip * size_of(x.dtype), plan.split.workers);

  const Kernels& kernels = call.kernels<Kernels>();
  cpu::parallel_for(plan.split.workers, [&](int64_t worker) {
    plan.for_each_tile(worker, [&](Tile tile) { kernels.post(operands, tile, buffers[worker]); });
  });
  call.finish(out);
}

}  // namespace tilewright::mhc
