// The checks of activations, weights and results that the MX products share.
#include "ops/mx/matmul/product_checks.h"

namespace tilewright::mx {

Dims check_activations(Checks& check, const Activations& a) {
  if (const auto* plain = std::get_if<TensorView>(&a)) {
    check.tensor({"a", *plain}, floats);
    check.min_rank({"a", *plain}, 1, "[..., K]");
    return plain->shape;
  }
  return check_tensor(check, TILEWRIGHT_PARTS_OF("a"), std::get<MXTensor>(a));
}

Dims check_weights(Checks& check, const MatmulInputs& inputs, bool grouped) {
  const Dims a = activations_shape(inputs.a);
  const Dims b = check_tensor(check, TILEWRIGHT_PARTS_OF("b"), inputs.b);
  const int64_t k = a[a.size() - 1];
  const int last = grouped ? 2 : 1;
  if (b.size() != last + 1 || b[last] != k) {
    const Format format = describe(inputs.b.format);
    const bool lacks_odd_k = b.size() == last + 1 && format.allows_partial_block && k < b[last] &&
                             data_bytes(inputs.b.format, k) == data_bytes(inputs.b.format, b[last]);
    check.fail(
        "b must have shape [", grouped ? "E, N, " : "N, ", k, "] to match a ", a, ", got ", b,
        lacks_odd_k ? text(" (an ", format.name, " tensor with an odd K must state its k)") : "");
  }
  if (inputs.options.bias) {
    const Argument bias{"bias", *inputs.options.bias};
    check.tensor(bias, floats);
    if (bias->shape != slice(b, 0, last)) {
      check.fail("bias must have shape ", slice(b, 0, last), " to match b ", b, ", got ",
                 bias->shape);
    }
  }
  return b;
}

void check_result(Checks& check, const MatmulInputs& inputs, const Dims& shape,
                  const TensorView& out) {
  const Argument result{"out", out};
  check.tensor(result, floats);
  check.shape(result, shape);
  check.writable(result, {});
  check_separate(check, result, TILEWRIGHT_PARTS_OF("b"), inputs.b);
  if (const auto* packed = std::get_if<MXTensor>(&inputs.a)) {
    check_separate(check, result, TILEWRIGHT_PARTS_OF("a"), *packed);
  } else {
    check.separate(result, {"a", std::get<TensorView>(inputs.a)});
  }
  if (inputs.options.bias) check.separate(result, {"bias", *inputs.options.bias});
}

std::optional<MutableTensorView> unless_empty(const std::optional<MutableTensorView>& gradient) {
  return gradient && element_count(*gradient) > 0 ? gradient : std::nullopt;
}

}  // namespace tilewright::mx
