// Carries out mx_quantize on the CPU.
#include "cpu/call.h"
#include "ops/mx/convert/convert_plan.h"
#include "ops/mx/convert/cpu/quantize_kernels.h"

namespace tilewright::mx {

void quantize_on_cpu(const TensorView& x, const MutableMXTensor& out, ScaleRounding rounding,
                     const Context& context) {
  cpu::Call call(context);
  const int last = x.rank() - 1;
  const int64_t k = x.shape[last];
  const Output data = call.output(out.data, 1);
  const Output scale = call.output(narrowed(out.scale, block_count(k)), 1);
  const TensorView values = call.input(x, 1);
  const QuantizeOperands operands{
      .dtype = x.dtype,
      .x = Rows(values, last),
      .format = out.format,
      .rounding = rounding,
      .data = MutableRows(data.view, last),
      .scale = MutableRows(scale.view, last),
      .rows_join =
          k % block_size == 0 && is_dense(values) && is_dense(data.view) && is_dense(scale.view),
  };
  const RowPlan plan = make_conversion_plan(quantize_name, element_count(x) / k, k, x.dtype,
                                            call.hardware(2 * byte_count(x)));
  const QuantizeKernels& kernels = call.kernels<QuantizeKernels>();
  cpu::for_each_tile(plan, [&](int64_t, Tile tile) { kernels.quantize(operands, tile); });
  call.finish(data);
  call.finish(scale);
}

}  // namespace tilewright::mx
