// Sizes the grids of the backward kernels, and fills in their arguments.
#include "ops/mx/matmul/cuda/backward_launches.h"

#include "ops/mx/matmul/cuda/portable_backward.h"

namespace tilewright::mx::on_cuda {

void multiply_by_weights(const cuda::Call& call, const TensorView& grad, const Matrices& b,
                         const MutableTensorView& out, const std::optional<BandList>& list,
                         const int* sources) {
  const int64_t across = ceil_div(b.weights.k, backward_tile);
  const int64_t bands = list ? list->cut.bands : ceil_div(grad.shape[0], backward_tile);
  call.launch({"multiply_by_weights", bands * across, backward_threads},
              backward_kernel(grad.dtype, b.format, b.tensor_scales.stride != 0),
              {.grad = grad.data,
               .grad_stride = grad.strides[0],
               .weights = b.weights,
               .strides = b.strides,
               .tensor_scales = b.tensor_scales,
               .row_bytes = data_bytes(b.format, b.weights.k),
               .aligned = b.is_aligned(4),
               .out = {out, out.rank() - 1},
               .out_dtype = out.dtype,
               .m = grad.shape[0],
               .bands = list ? list->bands : nullptr,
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

}  // namespace tilewright::mx::on_cuda
