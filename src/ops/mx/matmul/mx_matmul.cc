// The public mx_matmul: its checks, and the choice of back end.
#include "ops/dispatch.h"
#include "ops/mx/matmul/product_checks.h"
#include "ops/mx/matmul/products_checked.h"

namespace tilewright {
namespace mx {

Dims check_inputs(Checks& check, const MatmulInputs& inputs) {
  const Dims a = check_activations(check, inputs.a);
  return appended(slice(a, 0, a.size() - 1), check_weights(check, inputs, /*grouped=*/false)[0]);
}

Dims activations_shape(const Activations& a) {
  const auto* plain = std::get_if<TensorView>(&a);
  return plain != nullptr ? plain->shape : logical_shape(std::get<MXTensor>(a));
}

Dims matmul_result_shape(const MatmulInputs& inputs) {
  return Checked(matmul_name, inputs).specs();
}

void check_results_and_run(const Checked<MatmulInputs>& checked, const MutableTensorView& out,
                           const Context& context) {
  Checks check = checked.checks();
  const MatmulInputs& inputs = checked.inputs();
  check_result(check, inputs, checked.specs(), out);
  if (element_count(out) == 0) return;

  const Dims b = logical_shape(inputs.b);
  const Shape sizes{element_count(out) / b[0], b[0], b[1]};
  dispatch(checked.op(), out.device, context,
           [&](auto& call) { run_matmul(call, inputs, sizes, out); });
}

void matmul(const MatmulInputs& inputs, const MutableTensorView& out, const Context& context) {
  check_results_and_run(Checked(matmul_name, inputs), out, context);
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
