// Carries out mhc_reduce and its backward pass on the CPU.
#include "ops/mhc/reduce/reduce.h"

#include "core/row_plan.h"
#include "cpu/call.h"
#include "ops/mhc/reduce/cpu/reduce_kernels.h"

namespace tilewright::mhc {

using namespace on_cpu;

void run(cpu::Call& call, const ReduceInputs& inputs, const MutableTensorView& out_view) {
  const Shape shape = shape_of(inputs.x);
  const int axes = inputs.x.rank() - 2;
  const int64_t size = size_of(inputs.x.dtype);
  const StreamsByToken x(call.input(inputs.x, 1));
  const Rows h_pre(call.input(inputs.h_pre, 1), axes);
  const MutableTensorView out = call.output(out_view, 1);
  const MutableRows out_rows(out, axes);
  const bool streaming = call.should_stream(out, cpu::Stores::row_by_row);

  // Nothing is read twice, so only the result counts against fast memory.
  const RowPlan plan = plan_elementwise(
      {.op = reduce_name, .rows = shape.tokens, .cols = shape.width, .column_bytes = size},
      call.hardware(byte_count(inputs.x) + byte_count(out)));
  const auto& kernels = call.kernels<ReduceKernels>();
  cpu::for_each_tile(plan, [&](int64_t, Tile tile) {
    for (int64_t t = tile.rows.begin; t < tile.rows.end; ++t) {
      kernels.combine(x.at(t, tile.cols), h_pre.at<float>(t),
                      advanced(out_rows.at<void>(t), tile.cols.begin * size), streaming);
    }
  });
}

void run_backward(cpu::Call& call, const TensorView& grad_view, const ReduceInputs& inputs,
                  const MhcReduceGradients& out) {
  const Shape shape = shape_of(inputs.x);
  const int axes = inputs.x.rank() - 2;
  const Rows grad(call.input(grad_view, 1), axes);
  const StreamsByToken x(call.input(inputs.x, 1));
  const Rows h_pre(call.input(inputs.h_pre, 1), axes);
  const MutableTensorView out_x = call.output(out.x, 1);
  const MutableTensorView out_h_pre = call.output(out.h_pre, 1);
  const MutableRows out_streams(out_x, axes + 1);
  const MutableRows out_dots(out_h_pre, axes);
  const bool streaming = call.should_stream(out_x, cpu::Stores::row_by_row);

  const Split split(shape.tokens, call.hardware(2 * byte_count(inputs.x)).workers);
  const auto dots = call.worker_buffers<double>(shape.streams, split.workers);
  const auto& kernels = call.kernels<ReduceKernels>();
  cpu::for_each_unit(split, [&](int64_t worker, int64_t t) {
    const Streams token_grad{grad_view.dtype, grad.at<void>(t), 1, 0, shape.width};
    kernels.dots(x.at(t), token_grad.first, dots[worker]);
    for (int64_t j = 0; j < shape.streams; ++j) {
      write(out_dots.at<float>(t) + j, static_cast<float>(dots[worker][j]));
      kernels.combine(token_grad, h_pre.at<float>(t) + j,
                      out_streams.at<void>((t * shape.streams) + j), streaming);
    }
  });
}

}  // namespace tilewright::mhc
