#include "cuda/call.h"
#include "ops/mx/convert/cuda/convert_cuda_plan.h"
#include "ops/mx/convert/cuda/convert_kernels.h"

namespace tilewright::mx {
namespace {

/// The last axis of each is dense.
void convert(const cuda::Call& call, cuda::Kernel<ConvertArgs> kernel, const TensorView& values,
             const MXTensor& packed, int carry) {
  const int last = values.rank() - 1;
  const int64_t k = values.shape[last];
  const CudaConversionPlan plan = make_cuda_conversion_plan(
      call.op(), element_count(values) / k, k,
      is_dense(values) && is_dense(packed.data) && is_dense(packed.scale));
  const cuda::Rows value_rows(values, last);
  const cuda::Rows data_rows(packed.data, last);
  const bool aligned =
      value_rows.is_aligned() && data_rows.is_aligned(data_bytes(packed.format, octet));
  call.launch(plan.launch, kernel,
              {value_rows,
               data_rows,
               {packed.scale, last},
               plan.rows,
               plan.k,
               round_up(plan.k, convert_stretch),
               aligned,
               carry});
}

}  // namespace

void quantize_on_cuda(const TensorView& x, const MutableMXTensor& out, ScaleRounding rounding,
                      const Context& context) {
  cuda::Call call(quantize_name, x.device, context);
  const Output data = call.output(out.data, 1);
  const Output scale = call.output(narrowed(out.scale, block_count(x.shape[x.rank() - 1])), 1);
  convert(call, quantize_kernel(x.dtype, out.format), call.input(x, 1),
          {data.view, scale.view, out.format}, scale_carry(element_format(out.format), rounding));
  call.finish(data);
  call.finish(scale);
}

void dequantize_on_cuda(const MXTensor& t, const MutableTensorView& out_view,
                        const Context& context) {
  cuda::Call call(dequantize_name, out_view.device, context);
  const TensorView data = call.input(t.data, 1);
  const TensorView scale = call.input(used_scales(t), 1);
  const Output out = call.output(out_view, 1);
  convert(call, dequantize_kernel(out_view.dtype, t.format), out.view, {data, scale, t.format}, 0);
  call.finish(out);
}

}  // namespace tilewright::mx
