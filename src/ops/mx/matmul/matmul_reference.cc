// The specification of mx_matmul and its backward pass.
#include "ops/mx/convert/convert.h"
#include "ops/mx/matmul/matmul_backward.h"

namespace tilewright::mx {

Array<Sum> matmul_reference(const MatmulInputs& inputs) {
  const auto* plain = std::get_if<TensorView>(&inputs.a);
  const Array<double> a =
      plain != nullptr ? to_doubles(*plain) : dequantize_reference(std::get<MXTensor>(inputs.a));
  const Array<double> b = dequantize_reference(inputs.b);
  const int64_t columns = logical_shape(inputs.b)[0];
  const int64_t depth = logical_shape(inputs.b)[1];
  const Array<double> bias =
      inputs.options.bias ? to_doubles(*inputs.options.bias) : Array<double>(columns);

  Array<Sum> out(product(matmul_result_shape(inputs)));
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t m = i / columns;
    const int64_t n = i % columns;
    Sum sum;
    for (int64_t k = 0; k < depth; ++k) sum.add(a[(m * depth) + k] * b[(n * depth) + k]);
    sum.add(bias[n]);
    out[i] = sum;
  }
  return out;
}

ReferenceGradients backward_reference(const TensorView& grad_view, const MXTensor& b_tensor) {
  const Array<double> grad = to_doubles(grad_view);
  const Array<double> b = dequantize_reference(b_tensor);
  const int64_t rows = product(slice(grad_view.shape, 0, grad_view.rank() - 1));
  const int64_t columns = logical_shape(b_tensor)[0];
  const int64_t depth = logical_shape(b_tensor)[1];

  ReferenceGradients out{Array<Sum>(rows * depth), Array<Sum>(columns)};
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t n = 0; n < columns; ++n) {
      const double g = grad[(m * columns) + n];
      out.bias[n].add(g);
      for (int64_t k = 0; k < depth; ++k) out.a[(m * depth) + k].add(g * b[(n * depth) + k]);
    }
  }
  return out;
}

}  // namespace tilewright::mx
