#include "ops/mx/experts/cpu/routing.h"
#include "ops/mx/matmul/cpu/backward.h"
#include "ops/mx/matmul/cpu/wave_products.h"

namespace tilewright::mx {
namespace {

void zero_rows_in_no_group(const MutableTensorView& out, std::span<const int64_t> offsets) {
  const MutableRows rows(out, 1);
  for (const Range unused : {Range{0, offsets.front()}, Range{offsets.back(), out.shape[0]}}) {
    for (int64_t row = unused.begin; row < unused.end; ++row) {
      std::fill_n(rows.at<std::byte>(row), out.shape[1] * size_of(out.dtype), std::byte{});
    }
  }
}

}  // namespace

void grouped_on_cpu(const GroupedInputs& inputs, const Shape& shape,
                    const MutableTensorView& out_view, const Context& context) {
  cpu::Call call(context);
  const std::vector<int64_t> offsets = read_offsets(grouped_name, inputs.offsets, shape.m);
  const std::vector<Wave> waves = make_waves(offsets);
  const RowReader a(call, inputs.product.a);
  const GroupMatrices b(call, inputs.product.b, inputs.product.options.bias);
  const WaveProduct product(call, waves, b, a.fits_bfloat16(), inputs.product.options.precision);
  const Output out = call.output(out_view, 1);

  zero_rows_in_no_group(out.view, offsets);
  for (std::size_t wave = 0; wave < waves.size(); ++wave) {
    const int64_t first = waves[wave].rows.begin;
    product.run(wave, a.from(first), RowWriter(out.view).from(first));
  }
  call.finish(out);
}

void grouped_backward_on_cpu(const TensorView& grad_view, const MXTensor& b_tensor,
                             const TensorView& offsets_view, const Shape& shape,
                             const MatmulGradients& out, const Context& context) {
  cpu::Call call(context);
  const std::vector<int64_t> offsets = read_offsets(grouped_backward_name, offsets_view, shape.m);
  const RowReader grad(call, grad_view);
  const Output out_a = out.a ? call.output(*out.a, 1) : Output{};
  const Output out_bias = out.bias ? call.output(*out.bias, 1) : Output{};
  if (out.a) {
    const std::vector<Wave> waves = make_waves(offsets);
    const GroupMatrices b(call, b_tensor);
    const WaveGradient gradient(call, waves, b);
    zero_rows_in_no_group(out_a.view, offsets);
    for (std::size_t wave = 0; wave < waves.size(); ++wave) {
      const int64_t first = waves[wave].rows.begin;
      gradient.run(wave, {{grad.from(first), b}}, RowWriter(out_a.view).from(first));
    }
  }
  if (out.bias) sum_groups(call, grad, offsets, shape.n, RowWriter(out_bias.view));
  call.finish(out_a);
  call.finish(out_bias);
}

}  // namespace tilewright::mx
