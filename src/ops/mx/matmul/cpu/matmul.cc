#include "ops/mx/convert/cpu/stored_rows.h"
#include "ops/mx/matmul/cpu/tiles.h"

namespace tilewright::mx {
namespace {

const float* bias_as_floats(cpu::Call& call, const std::optional<TensorView>& bias) {
  if (!bias) return nullptr;
  const TensorView dense = call.input(*bias, 1);
  auto* values = call.scratch().take<float>(dense.shape[0]);
  call.kernels<MatmulKernels>().widen({dense.dtype, dense.data, dense.shape[0]}, values);
  return values;
}

}  // namespace

void matmul_on_cpu(const MatmulInputs& inputs, const Shape& shape,
                   const MutableTensorView& out_view, const Context& context) {
  cpu::Call call(context);
  const MatmulKernels& kernels = call.kernels<MatmulKernels>();
  const MatmulPlan plan =
      make_matmul_plan(shape, inputs.b.format, product_hardware(call, equivalent_bytes(shape)));
  const RowReader reader(call, inputs.a);
  const Multiplier& multiplier =
      kernels.multiplier(inputs.b.format, reader.fits_bfloat16(), inputs.options.precision);
  PackedActivations a = packed_layout(plan, kernels, multiplier, {0, shape.m});
  a.words = call.scratch().take<Word>(a.panel_stride, a.panels());
  pack_activations(call, reader, shape.k, {&a, 1});

  const PackedRows b = packed_rows(call, inputs.b);
  const float* bias = bias_as_floats(call, inputs.options.bias);
  const Output out = call.output(out_view, 1);
  const RowWriter out_rows(out.view);
  const int64_t stride = plan.sums_stride();
  const auto all_sums = call.worker_buffers<float>(stride * plan.tile_cols, plan.split.workers);

  cpu::for_each_unit(plan.split, [&](int64_t worker, int64_t unit) {
    float* sums = all_sums[worker];
    const auto [tokens, cols] = plan.tile(unit);
    std::fill_n(sums, stride * plan.tile_cols, 0.0F);
    add_product(plan, multiplier, a, tokens, weights_of(b, cols, shape.k), sums, stride);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      kernels.store(out_rows.part(token, cols), sums + (token - tokens.begin), stride,
                    bias != nullptr ? bias + cols.begin : nullptr);
    }
  });
  call.finish(out);
}

}  // namespace tilewright::mx
