// Carries out mx_quantize and mx_dequantize on a GPU.
#include "cuda/call.h"
#include "ops/mx/convert/cuda/convert_cuda_plan.h"
#include "ops/mx/convert/cuda/convert_kernels.h"

namespace tilewright::mx {

using namespace on_cuda;

namespace {

/// Returns how many leading axes number the kernels' rows. The remaining axes join into one long
/// row, which they can if they hold whole blocks without gaps, and share a tensor scale.
int row_axes(const TensorView& values, const MXTensor& packed) {
  int axes = values.rank() - 1;
  if (values.shape[axes] % describe(packed.format).block != 0) return axes;
  const std::optional<TensorView> tensor_scales = row_scales(packed);
  const auto joins = [&](int axis) {
    const int tail = values.rank() - axis;
    return has_dense_tail(values, tail) && has_dense_tail(packed.data, tail) &&
           has_dense_tail(packed.scale, tail) &&
           (!tensor_scales || tensor_scales->strides[axis] == 0);
  };
  while (axes > 0 && joins(axes - 1)) --axes;
  return axes;
}

struct Conversion {
  int axes;        ///< As `row_axes` counts them.
  int64_t joined;  ///< How many of the tensors' rows make one of `rows`.
  ConvertedRows rows;
  cuda::Launch launch;
};

/// The last axis of each tensor must be dense.
Conversion arrange(const char* op, const TensorView& values, const MXTensor& packed) {
  const int last = values.rank() - 1;
  const int axes = row_axes(values, packed);
  const int64_t joined = product(slice(values.shape, axes, last));
  const CudaConversionPlan plan = make_cuda_conversion_plan(
      op, product(slice(values.shape, 0, last)), values.shape[last], joined);
  const cuda::Rows value_rows(values, axes);
  const cuda::Rows data_rows(packed.data, axes);
  return {axes,
          joined,
          {.values = value_rows,
           .data = data_rows,
           .scale = {packed.scale, axes},
           .count = plan.rows,
           .k = plan.k,
           .padded_k = round_up(plan.k, convert_stretch),
           .aligned =
               value_rows.is_aligned() && data_rows.is_aligned(data_bytes(packed.format, octet))},
          plan.launch};
}

}  // namespace

void run_quantize(cuda::Call& call, const TensorView& x, const MutableMXTensor& out,
                  ScaleRounding rounding) {
  const MutableTensorView data = call.output(out.data, 1);
  const MutableTensorView scale =
      call.output(narrowed(out.scale, block_count(out.format, x.shape[x.rank() - 1])), 1);
  MXTensor packed{data, scale, out.format, x.shape[x.rank() - 1]};
  const MutableTensorView tensor_scale = call.optional_output(out.tensor_scale, x.rank() - 1);
  if (out.tensor_scale) packed.tensor_scale = TensorView(tensor_scale);
  const Conversion conversion = arrange(quantize_name, call.input(x, 1), packed);
  QuantizeArgs args{
      .rows = conversion.rows,
      .scale_carry = scale_carry(describe(out.format).element, rounding),
      .matrices = nullptr,
      .matrix_rows = ceil_div(matrix_rows(x), std::max<int64_t>(conversion.joined, 1))};

  if (out.tensor_scale) {
    const int64_t matrices = element_count(tensor_scale);
    args.matrices = call.scratch().take<MatrixScale>(matrices);
    call.zero(args.matrices, matrices * bytes_of<MatrixScale>);
    cuda::Launch search = conversion.launch;
    search.kernel = "largest_magnitude";
    call.launch(search, largest_magnitude_kernel(x.dtype, out.format), args);
    call.launch(cuda::per_thread("tensor_scale", matrices), tensor_scale_kernel(x.dtype),
                {args.matrices, static_cast<float*>(tensor_scale.data), matrices,
                 scaled_range(out.format)});
  }
  call.launch(conversion.launch, quantize_kernel(x.dtype, out.format), args);
}

void run_dequantize(cuda::Call& call, const MXTensor& t, const MutableTensorView& out_view) {
  MXTensor packed = t;
  packed.data = call.input(t.data, 1);
  packed.scale = call.input(used_scales(t), 1);
  if (t.tensor_scale) packed.tensor_scale = call.input(*t.tensor_scale, 0);
  const MutableTensorView out = call.output(out_view, 1);
  const Conversion conversion = arrange(dequantize_name, out, packed);
  const std::optional<TensorView> tensor_scales = row_scales(packed);
  call.launch(conversion.launch, dequantize_kernel(out_view.dtype, t.format),
              {conversion.rows,
               tensor_scales ? cuda::Rows(*tensor_scales, conversion.axes) : cuda::Rows()});
}

}  // namespace tilewright::mx
