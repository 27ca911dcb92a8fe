// The public mx_quantize and mx_dequantize: their checks, and the choice of back end.
#include "ops/dispatch.h"
#include "ops/mx/convert/convert.h"

namespace tilewright {
namespace mx {
namespace {

void check_whole_blocks(const Checks& check, const TensorView& x, const Format& format) {
  if (!format.allows_partial_block && x.shape[x.rank() - 1] % format.block != 0) {
    check.fail("the last axis of x must be a multiple of ", format.block, " for ", format.name,
               ", got shape ", x.shape);
  }
}

void check_rounding(const Checks& check, ScaleRounding rounding, const Format& format) {
  if (format.scale != ScaleType::e8m0 && rounding != ScaleRounding::floor) {
    check.fail("scale_rounding must be left at its default for ", format.name,
               ", whose scales are not powers of two and always round to nearest");
  }
}

/// One number for each matrix, in a shape that broadcasts against the rows.
Dims tensor_scale_shape(const TensorView& x) {
  return x.rank() > 1 ? appended(slice(x.shape, 0, x.rank() - 2), 1) : Dims{};
}

void check_output(Checks& check, const TensorView& x, const MXTensor& out) {
  const Dims shape = check_tensor(check, TILEWRIGHT_PARTS_OF("out"), out);
  if (shape != x.shape) check.fail("out must stand for the shape of x ", x.shape, ", got ", shape);
  const Argument data{"out.data", out.data};
  const Argument scale{"out.scale", out.scale};
  check.writable(data, {{"x", x}});
  check.writable(scale, {{"x", x}, data});
  if (out.tensor_scale) {
    const Argument source{"x", x};
    check.results({{"out.tensor_scale",
                    out.tensor_scale,
                    {DType::float32},
                    tensor_scale_shape(x),
                    nullptr,
                    &source}},
                  {source, data, scale});
  }
}

}  // namespace

Dims check_inputs(Checks& check, const QuantizeInputs& inputs) {
  check.tensor({"x", inputs.x}, floats);
  check.min_rank({"x", inputs.x}, 1, "[..., K]");
  return inputs.x.shape;
}

Dims check_inputs(Checks& check, const DequantizeInputs& inputs) {
  return check_tensor(check, TILEWRIGHT_PARTS_OF("t"), inputs.t);
}

QuantizedSpec quantized_spec(const Checked<QuantizeInputs>& checked, MXFormat format) {
  const TensorView& x = checked.inputs().x;
  check_whole_blocks(checked.checks(), x, describe(format));
  const int64_t k = x.shape[x.rank() - 1];
  QuantizedSpec spec{{DType::uint8, narrowed(x, data_bytes(format, k)).shape},
                     {DType::uint8, narrowed(x, block_count(format, k)).shape}};
  if (describe(format).has_tensor_scale) {
    spec.tensor_scale = {DType::float32, tensor_scale_shape(x)};
  }
  return spec;
}

QuantizedSpec quantized_spec(const TensorView& x, MXFormat format) {
  return quantized_spec(Checked(quantize_name, QuantizeInputs{x}), format);
}

void check_results_and_run(const Checked<QuantizeInputs>& checked, const MutableMXTensor& out,
                           ScaleRounding rounding, const Context& context) {
  Checks check = checked.checks();
  const TensorView& x = checked.inputs().x;
  check_output(check, x, out);
  check_rounding(check, rounding, describe(out.format));
  if (element_count(out.tensor_scale ? TensorView(*out.tensor_scale) : x) == 0) return;
  dispatch(checked.op(), x.device, context,
           [&](auto& call) { run_quantize(call, x, out, rounding); });
}

void check_results_and_run(const Checked<DequantizeInputs>& checked, const MutableTensorView& out,
                           const Context& context) {
  Checks check = checked.checks();
  const MXTensor& t = checked.inputs().t;
  const TensorView written = out;
  check.tensor({"out", written}, floats);
  check.shape({"out", written}, checked.specs());
  check.writable({"out", written}, {});
  check_separate(check, {"out", written}, TILEWRIGHT_PARTS_OF("t"), t);
  if (element_count(out) == 0) return;
  dispatch(checked.op(), out.device, context, [&](auto& call) { run_dequantize(call, t, out); });
}

}  // namespace mx

void mx_quantize(const TensorView& x, const MutableMXTensor& out, ScaleRounding scale_rounding,
                 const Context& context) {
  const Checked checked(mx::quantize_name, mx::QuantizeInputs{x});
  check_results_and_run(checked, out, scale_rounding, context);
}

void mx_dequantize(const MXTensor& t, const MutableTensorView& out, const Context& context) {
  check_results_and_run(Checked(mx::dequantize_name, mx::DequantizeInputs{t}), out, context);
}

}  // namespace tilewright
