#include "ops/mx/matmul/cpu/backward.h"

#include <array>

#include "ops/mx/convert/cpu/stored_rows.h"
#include "ops/mx/matmul/backward.h"
#include "ops/mx/matmul/cpu/tiles.h"

namespace tilewright::mx {
namespace {

void multiply_by_weights(cpu::Call& call, const RowReader& grad, const MXTensor& b_tensor,
                         const Shape& shape, const RowWriter& out) {
  const BackwardPlan plan = make_backward_plan(shape, call.hardware(equivalent_bytes(shape)));
  const PackedRows b = packed_rows(call, b_tensor);
  const auto buffers = call.worker_buffers<float>(plan.tile_floats(), plan.split.workers);
  cpu::for_each_unit(plan.split, [&](int64_t worker, int64_t unit) {
    GradientTile tile(call, plan, plan.tile(unit), buffers[worker]);
    tile.add(grad, b, 0);
    tile.store(out);
  });
}

}  // namespace

// A unit is a strip of a group's columns, summed in float64. Groups change fastest, so that uneven
// ones are spread over the workers.
void sum_groups(const cpu::Call& call, const RowReader& grad, std::span<const int64_t> offsets,
                int64_t n, const RowWriter& out) {
  constexpr int64_t strip = 512;
  const int64_t groups = std::ssize(offsets) - 1;
  const Split split(groups * ceil_div(n, strip),
                    call.hardware((offsets.back() - offsets[0]) * n * bytes_of<float>).workers);
  cpu::for_each_unit(split, [&](int64_t, int64_t unit) {
    const auto group = static_cast<std::size_t>(unit % groups);
    const Range cols = nth_part(unit / groups, strip, n);
    std::array<float, strip> values{};
    std::array<double, strip> sums{};
    for (int64_t row = offsets[group]; row < offsets[group + 1]; ++row) {
      grad.read(row, cols, values.data());
      std::transform(sums.begin(), sums.begin() + cols.size(), values.begin(), sums.begin(),
                     [](double sum, float value) { return sum + value; });
    }
    std::ranges::transform(sums, values.begin(),
                           [](double sum) { return static_cast<float>(sum); });
    call.kernels<MatmulKernels>().store(out.part(unit % groups, cols), values.data(), 1, nullptr);
  });
}

void backward_on_cpu(const TensorView& grad_view, const MXTensor& b, const Shape& shape,
                     const MatmulGradients& out, const Context& context) {
  cpu::Call call(context);
  const RowReader grad(call, grad_view);
  const Output out_a = out.a ? call.output(*out.a, 1) : Output{};
  const Output out_bias = out.bias ? call.output(*out.bias, 1) : Output{};
  if (out.a) multiply_by_weights(call, grad, b, shape, RowWriter(out_a.view));
  if (out.bias) {
    sum_groups(call, grad, std::array<int64_t, 2>{0, shape.m}, shape.n, RowWriter(out_bias.view));
  }
  call.finish(out_a);
  call.finish(out_bias);
}

}  // namespace tilewright::mx
