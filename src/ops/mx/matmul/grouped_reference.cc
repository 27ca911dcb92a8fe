// The specification of mx_grouped_matmul and its backward pass.
#include "ops/mx/matmul/grouped_matmul.h"
#include "ops/mx/matmul/reference_matrices.h"

namespace tilewright::mx {
namespace {

/// Calls `body(e, row)` for each row that is in a group.
template <class Body>
void for_each_row(const TensorView& offsets_view, Body body) {
  const Array<double> offsets = to_doubles(offsets_view);
  for (int64_t e = 0; e + 1 < offsets.size(); ++e) {
    for (int64_t row = std::llround(offsets[e]); row < std::llround(offsets[e + 1]); ++row) {
      body(e, row);
    }
  }
}

}  // namespace

Array<Sum> grouped_reference(const GroupedInputs& inputs) {
  const auto* plain = std::get_if<TensorView>(&inputs.product.a);
  const Array<double> a = plain != nullptr
                              ? to_doubles(*plain)
                              : dequantize_reference(std::get<MXTensor>(inputs.product.a));
  const ReferenceMatrices b(inputs.product.b, inputs.product.options.bias);
  const int64_t depth = logical_shape(inputs.product.b)[2];
  Array<Sum> out(product(grouped_result_shape(inputs)));
  for_each_row(inputs.offsets, [&](int64_t e, int64_t row) {
    add_to_row(out, row, b.forward(e, row_of(a, row, depth)));
  });
  return out;
}

ReferenceGradients grouped_backward_reference(const TensorView& grad_view, const MXTensor& b_tensor,
                                              const TensorView& offsets) {
  const GradientShapes shapes = grouped_gradient_shapes(grad_view, b_tensor, offsets);
  const Array<double> grad = to_doubles(grad_view);
  const ReferenceMatrices b(b_tensor);
  ReferenceGradients out{Array<Sum>(product(shapes.a)), Array<Sum>(product(shapes.bias))};
  for_each_row(offsets, [&](int64_t e, int64_t row) {
    const Array<Sum> incoming = row_of(grad, row, grad_view.shape[1]);
    add_to_row(out.a, row, b.backward(e, incoming));
    add_to_row(out.bias, e, incoming);
  });
  return out;
}

}  // namespace tilewright::mx
