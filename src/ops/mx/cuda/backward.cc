#include "ops/mx/backward.h"

#include "cuda/call.h"
#include "ops/mx/cuda/backward_kernels.h"

namespace tilewright::mx {

void backward_on_cuda(const TensorView& grad_view, const MXTensor& b, const Shape& shape,
                      const MatmulGradients& out, const Context& context) {
  cuda::Call call(backward_name, grad_view.device, context);
  const int last = grad_view.rank() - 1;
  const bool is_matrix = has_dense_tail(grad_view, 1) && cuda::Rows(grad_view, last).is_linear();
  const TensorView grad = call.input(grad_view, is_matrix ? 1 : grad_view.rank());
  const int64_t grad_stride = cuda::Rows(grad, last).stride / size_of(grad.dtype);
  const Output out_a = out.a ? call.output(*out.a, 1) : Output{};
  const Output out_bias = out.bias ? call.output(*out.bias, 1) : Output{};

  if (out.a) {
    const TensorView data = call.input(b.data, 1);
    const TensorView scale = call.input(used_scales(b), 1);
    const int64_t across = ceil_div(shape.k, backward_tile);
    call.launch(
        {"multiply_by_weights", ceil_div(shape.m, backward_tile) * across, backward_threads},
        backward_kernel(grad.dtype),
        {.grad = grad.data,
         .grad_stride = grad_stride,
         .data = static_cast<const std::uint8_t*>(data.data),
         .data_stride = data.strides[0],
         .scale = static_cast<const std::uint8_t*>(scale.data),
         .scale_stride = scale.strides[0],
         .format = b.format,
         .row_bytes = data.shape[1],
         .aligned = cuda::Rows(data, 1).is_aligned(4),
         .out = {out_a.view, last},
         .out_dtype = out_a.view.dtype,
         .m = shape.m,
         .n = shape.n,
         .k = shape.k,
         .tiles_across = across});
  }
  if (out.bias) {
    call.launch({"sum_rows", ceil_div(shape.n, cuda::warp_size), cuda::warp_size, bias_groups},
                bias_backward_kernel(),
                {grad.data, grad.dtype, grad_stride, out_bias.view.data, out_bias.view.dtype,
                 shape.m, shape.n});
  }
  call.finish(out_a);
  call.finish(out_bias);
}

}  // namespace tilewright::mx
