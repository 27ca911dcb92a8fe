#include "core/build.h"
#include "ops/mx/mx.h"

namespace tilewright {
namespace mx {
namespace {

/// Returns the shape of the result.
Dims check_inputs(Checks& check, const MatmulInputs& inputs) {
  if (const auto* plain = std::get_if<TensorView>(&inputs.a)) {
    check.tensor({"a", *plain}, floats);
    check.min_rank({"a", *plain}, 1, "[..., K]");
  } else {
    check_tensor(check, {"a.data", "a.scale", "a.k"}, std::get<MXTensor>(inputs.a));
  }
  const Dims a = activations_shape(inputs.a);
  const Dims b = check_tensor(check, {"b.data", "b.scale", "b.k"}, inputs.b);
  const int last = a.size() - 1;
  if (b.size() != 2 || b[1] != a[last]) {
    const bool lacks_odd_k = b.size() == 2 && inputs.b.format == MXFormat::e2m1 &&
                             a[last] % 2 == 1 && b[1] == a[last] + 1;
    check.fail("b must have shape [N, ", a[last], "] to match a ", a, ", got ", b,
               lacks_odd_k ? " (an e2m1 tensor with an odd K must state its k)" : "");
  }
  if (inputs.options.bias) {
    const Argument bias{"bias", *inputs.options.bias};
    check.tensor(bias, floats);
    if (bias->shape != Dims{b[0]}) {
      check.fail("bias must have shape [", b[0], "] to match b ", b, ", got ", bias->shape);
    }
  }
  return appended(slice(a, 0, last), b[0]);
}

}  // namespace

Dims activations_shape(const Activations& a) {
  const auto* plain = std::get_if<TensorView>(&a);
  return plain != nullptr ? plain->shape : logical_shape(std::get<MXTensor>(a));
}

Dims matmul_result_shape(const MatmulInputs& inputs) {
  Checks check(matmul_name);
  return check_inputs(check, inputs);
}

void matmul(const MatmulInputs& inputs, const MutableTensorView& out, const Context& context) {
  Checks check(matmul_name);
  const Dims shape = check_inputs(check, inputs);
  const TensorView written = out;
  const Argument result{"out", written};
  check.tensor(result, floats);
  check.shape(result, shape);
  check.writable(result, {{"b.data", inputs.b.data}, {"b.scale", inputs.b.scale}});
  if (const auto* packed = std::get_if<MXTensor>(&inputs.a)) {
    check.separate(result, {"a.data", packed->data});
    check.separate(result, {"a.scale", packed->scale});
  } else {
    check.separate(result, {"a", std::get<TensorView>(inputs.a)});
  }
  if (inputs.options.bias) check.separate(result, {"bias", *inputs.options.bias});
  if (element_count(out) == 0) return;

  const Dims b = logical_shape(inputs.b);
  const Shape sizes{element_count(out) / b[0], b[0], b[1]};
  if constexpr (has_cuda) {
    if (is_gpu(out.device)) return matmul_on_cuda(inputs, sizes, out, context);
  }
  matmul_on_cpu(inputs, sizes, out, context);
}

}  // namespace mx

void mx_matmul(const MXTensor& a, const MXTensor& b, const MutableTensorView& out,
               const MatmulOptions& options, const Context& context) {
  mx::matmul({a, b, options}, out, context);
}

void mx_matmul(const TensorView& a, const MXTensor& b, const MutableTensorView& out,
               const MatmulOptions& options, const Context& context) {
  mx::matmul({a, b, options}, out, context);
}

}  // namespace tilewright
