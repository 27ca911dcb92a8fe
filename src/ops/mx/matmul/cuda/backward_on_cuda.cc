// The backward passes of mx_matmul and mx_grouped_matmul on a GPU.
#include "ops/mx/matmul/cuda/backward_launches.h"
#include "ops/mx/matmul/cuda/group_offsets.h"
#include "ops/mx/matmul/grouped_matmul.h"
#include "ops/mx/matmul/matmul_backward.h"

namespace tilewright::mx {

using namespace on_cuda;

void run_backward(cuda::Call& call, const TensorView& grad_view, const MXTensor& b,
                  const Shape& /*shape*/, const MatmulGradients& out) {
  const TensorView grad = as_matrix(call, grad_view);
  const MutableTensorView out_a = call.optional_output(out.a, 1);
  const MutableTensorView out_bias = call.optional_output(out.bias, 1);
  if (out.a) BackwardProduct(call, grad, Matrices(call, b), out_a).run();
  if (out.bias) sum_rows(call, grad, out_bias);
}

void run_grouped_backward(cuda::Call& call, const TensorView& grad_view, const MXTensor& b,
                          const TensorView& offsets_view, const Shape& shape,
                          const MatmulGradients& out) {
  cuda::throw_deferred_error();
  const TensorView grad = as_matrix(call, grad_view);
  const Offsets offsets(call, offsets_view, shape.m);
  const MutableTensorView out_a = call.optional_output(out.a, 1);
  const MutableTensorView out_bias = call.optional_output(out.bias, 1);

  const Cut cut = grouped_backward_cut(out.a ? shape.m : 0, offsets.groups());
  const BandList list{cut, call.scratch().take<Band>(cut.bands)};
  offsets.list_bands({0, shape.m}, list);
  if (out.a) BackwardProduct(call, grad, Matrices(call, b), out_a, list).run();
  if (out.bias) sum_rows(call, grad, out_bias, offsets.values);
}

}  // namespace tilewright::mx
