#include "core/build.h"
#include "ops/mx/convert/convert.h"

namespace tilewright {
namespace mx {
namespace {

void check_input(Checks& check, const TensorView& x) {
  check.tensor({"x", x}, floats);
  check.min_rank({"x", x}, 1, "[..., K]");
}

}  // namespace

QuantizedSpec quantized_spec(const TensorView& x, MXFormat format) {
  Checks check(quantize_name);
  check_input(check, x);
  const int64_t k = x.shape[x.rank() - 1];
  return {{DType::uint8, narrowed(x, data_bytes(format, k)).shape},
          {DType::uint8, narrowed(x, block_count(k)).shape}};
}

}  // namespace mx

void mx_quantize(const TensorView& x, const MutableMXTensor& out, ScaleRounding scale_rounding,
                 const Context& context) {
  Checks check(mx::quantize_name);
  mx::check_input(check, x);
  const MXTensor written = out;
  const Dims shape = mx::check_tensor(check, TILEWRIGHT_PARTS_OF("out"), written);
  if (shape != x.shape) check.fail("out must stand for the shape of x ", x.shape, ", got ", shape);
  check.writable({"out.data", written.data}, {{"x", x}});
  check.writable({"out.scale", written.scale}, {{"x", x}, {"out.data", written.data}});
  if (element_count(x) == 0) return;
  if constexpr (has_cuda) {
    if (is_gpu(x.device)) return mx::quantize_on_cuda(x, out, scale_rounding, context);
  }
  mx::quantize_on_cpu(x, out, scale_rounding, context);
}

void mx_dequantize(const MXTensor& t, const MutableTensorView& out, const Context& context) {
  Checks check(mx::dequantize_name);
  const Dims shape = mx::check_tensor(check, TILEWRIGHT_PARTS_OF("t"), t);
  const TensorView written = out;
  check.tensor({"out", written}, floats);
  check.shape({"out", written}, shape);
  check.writable({"out", written}, {});
  mx::check_separate(check, {"out", written}, TILEWRIGHT_PARTS_OF("t"), t);
  if (element_count(out) == 0) return;
  if constexpr (has_cuda) {
    if (is_gpu(out.device)) return mx::dequantize_on_cuda(t, out, context);
  }
  mx::dequantize_on_cpu(t, out, context);
}

}  // namespace tilewright
