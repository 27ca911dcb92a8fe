#include "ops/mx/matmul/cuda/backward.h"

#include "ops/mx/matmul/backward.h"
#include "ops/mx/matmul/cuda/backward_kernels.h"

namespace tilewright::mx {

void multiply_by_weights(const cuda::Call& call, const TensorView& grad, const Matrices& b,
                         const MutableTensorView& out, const std::optional<SpanList>& list,
                         const int* sources) {
  const int64_t across = ceil_div(b.weights.k, backward_tile);
  const int64_t spans = list ? list->cut.spans : ceil_div(grad.shape[0], backward_tile);
  call.launch({"multiply_by_weights", spans * across, backward_threads},
              backward_kernel(grad.dtype),
              {.grad = grad.data,
               .grad_stride = grad.strides[0],
               .weights = b.weights,
               .steps = b.steps,
               .format = b.format,
               .row_bytes = data_bytes(b.format, b.weights.k),
               .aligned = b.is_aligned(4),
               .out = {out, out.rank() - 1},
               .out_dtype = out.dtype,
               .m = grad.shape[0],
               .spans = list ? list->spans : nullptr,
               .sources = sources,
               .tiles_across = across});
}

void sum_rows(const cuda::Call& call, const TensorView& grad, const MutableTensorView& out,
              Integers offsets) {
  const int64_t n = grad.shape[1];
  const int64_t across = ceil_div(n, cuda::warp_size);
  call.launch({"sum_rows", element_count(out) / n * across, cuda::warp_size, bias_groups},
              bias_backward_kernel(),
              {grad.data,
               grad.dtype,
               grad.strides[0],
               offsets,
               {out, out.rank() - 1},
               out.dtype,
               grad.shape[0],
               n,
               across});
}

void backward_on_cuda(const TensorView& grad_view, const MXTensor& b, const Shape& /*shape*/,
                      const MatmulGradients& out, const Context& context) {
  cuda::Call call(backward_name, grad_view.device, context);
  const TensorView grad = as_matrix(call, grad_view);
  const Output out_a = out.a ? call.output(*out.a, 1) : Output{};
  const Output out_bias = out.bias ? call.output(*out.bias, 1) : Output{};
  if (out.a) multiply_by_weights(call, grad, Matrices(call, b), out_a.view);
  if (out.bias) sum_rows(call, grad, out_bias.view);
  call.finish(out_a);
  call.finish(out_bias);
}

}  // namespace tilewright::mx
