#include "ops/mx/cpu/activations.h"
#include "ops/mx/cpu/convert.h"
#include "ops/mx/plan.h"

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
  const MatmulPlan plan = make_matmul_plan(shape, call.hardware(equivalent_bytes(shape)));
  const bool blocked = plan.path == MatmulPlan::Path::blocked;
  const auto* plain = std::get_if<TensorView>(&inputs.a);
  const Multiplier& multiplier =
      kernels.multiplier(inputs.b.format, plain == nullptr || plain->dtype == DType::bfloat16);
  const Multiplier::Kernel multiply = blocked ? multiplier.blocked : multiplier.few_rows;

  const PackedActivations a =
      pack_activations(call, inputs.a, shape, multiplier, blocked ? kernels.panel_tokens : 1);
  const PackedRows b = packed_rows(call, inputs.b);
  const float* bias = bias_as_floats(call, inputs.options.bias);
  const Output out = call.output(out_view, 1);
  const MutableRows out_rows(out.view, out.view.rank() - 1);

  // Results are read across this stride, so keep it off the powers of two that share cache sets.
  const int64_t sums_stride = plan.tile_rows + (blocked ? 16 : 0);
  const int64_t tile_sums = sums_stride * plan.tile_cols;
  const auto all_sums = call.worker_buffers<float>(tile_sums, plan.split.workers);

  cpu::parallel_for(plan.split.workers, [&](int64_t worker) {
    float* sums = all_sums[worker];
    const Range share = plan.split.share(worker);
    for (int64_t unit = share.begin; unit < share.end; ++unit) {
      const auto [tokens, cols] = plan.tile(unit);
      std::fill_n(sums, tile_sums, 0.0F);
      for (int64_t k = 0; k < shape.k; k += plan.depth) {
        const PackedRow first = b.at(cols.begin, k);
        const Weights weights{first.data,  b.data.offsets().stride(),
                              first.scale, b.scale.offsets().stride(),
                              cols.size(), std::min(plan.depth, shape.k - k)};
        multiply(weights, a.at(tokens.begin, k), a.panel_stride, tokens.size(), sums, sums_stride);
      }
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        void* row = out_rows.at<std::byte>(token) + (cols.begin * size_of(out.view.dtype));
        kernels.store({out.view.dtype, row, cols.size()}, sums + (token - tokens.begin),
                      sums_stride, bias != nullptr ? bias + cols.begin : nullptr);
      }
    }
  });
  call.finish(out);
}

}  // namespace tilewright::mx
