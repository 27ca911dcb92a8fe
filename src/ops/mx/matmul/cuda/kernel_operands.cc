// Stages a product's tensors for a GPU, and describes them as its kernels' arguments.
#include "ops/mx/matmul/cuda/kernel_operands.h"

#include "ops/mx/matmul/cuda/hopper/hopper_tiles.h"

namespace tilewright::mx::on_cuda {

namespace {

/// Returns the tensor scales of all the rows, one stride apart. They are copied if their axes do
/// not allow that.
TensorScales linear_tensor_scales(cuda::Call& call, const MXTensor& a) {
  const std::optional<TensorView> scales = row_scales(a);
  if (!scales) return {};
  const int axes = scales->rank();
  const TensorView staged = call.input(*scales, cuda::Rows(*scales, axes).is_linear() ? 0 : axes);
  return {static_cast<const float*>(staged.data),
          cuda::Rows(staged, axes).stride / bytes_of<float>};
}

}  // namespace

TensorScales Source::token_scales(int64_t first) const {
  return {tensor_scales.data + (first * tensor_scales.stride), tensor_scales.stride};
}

Source source_of(cuda::Call& call, const Activations& a) {
  if (const auto* plain = std::get_if<TensorView>(&a)) {
    const cuda::Rows rows(call.input(*plain, 1), plain->rank() - 1);
    return {rows, {}, pack_kernel(plain->dtype), terms_in(plain->dtype)};
  }
  const auto& stored = std::get<MXTensor>(a);
  const int axes = stored.data.rank() - 1;
  const cuda::Rows data(call.input(stored.data, 1), axes);
  const cuda::Rows scale(call.input(used_scales(stored), 1), axes);
  return {.data = data,
          .scale = scale,
          .pack = pack_kernel(stored.format),
          .terms = 1,
          .can_fold = stored.format == folded_activations && data.is_linear() &&
                      data.is_aligned(4) && scale.is_linear(),
          .tensor_scales = linear_tensor_scales(call, stored)};
}

TensorView as_matrix(cuda::Call& call, const TensorView& view) {
  const int last = view.rank() - 1;
  const bool is_matrix = has_dense_tail(view, 1) && cuda::Rows(view, last).is_linear();
  const TensorView staged = call.input(view, is_matrix ? 1 : view.rank());
  const int64_t stride = cuda::Rows(staged, last).stride / size_of(view.dtype);
  const Dims shape{product(slice(view.shape, 0, last)), view.shape[last]};
  return {staged.data, view.dtype, shape, {stride, 1}, view.device};
}

Integers integers_of(cuda::Call& call, const TensorView& view) {
  return {call.input(view, view.rank()).data, view.dtype == DType::int64};
}

Matrices::Matrices(cuda::Call& call, const MXTensor& b, const std::optional<TensorView>& given_bias)
    : format(b.format) {
  const TensorView data = call.input(b.data, 1);
  const TensorView scale = call.input(used_scales(b), 1);
  const int axis = data.rank() - 2;
  const int64_t n = data.shape[axis];
  const auto rows = [&](const TensorView& view) -> ByteRows {
    const int64_t any = round_up(view.shape[axis + 1], cuda::vector_bytes);
    return {static_cast<const std::uint8_t*>(view.data), n == 1 ? any : view.strides[axis]};
  };
  weights = {rows(data), rows(scale), n, logical_shape(b)[axis + 1]};
  if (axis > 0) {
    groups = data.shape[0];
    strides = {data.strides[0], scale.strides[0]};
  }
  data_rows_ = {data, axis + 1};
  scale_rows_ = {scale, axis + 1};
  if (const std::optional<TensorView> given = row_scales(b)) {
    const TensorView view = call.input(*given, 0);
    tensor_scales = {static_cast<const float*>(view.data), view.strides[axis],
                     axis > 0 ? view.strides[0] : 0};
  }
  if (!given_bias) return;
  const TensorView view = call.input(*given_bias, 0);
  bias = {view.data, view.dtype, view.strides[axis], axis > 0 ? view.strides[0] : 0};
}

bool Matrices::is_aligned(int64_t bytes) const { return data_rows_.is_aligned(bytes); }

bool Matrices::has_aligned_scales() const {
  return scale_rows_.is_aligned(block_count(format, run_size));
}

Factor Matrices::factor(const Result& result) const {
  const int64_t block = describe(format).block;
  const bool has_aligned_runs = is_aligned(cuda::vector_bytes) && has_aligned_scales();
  const bool has_aligned_blocks =
      is_aligned(std::min<int64_t>(data_bytes(format, block), cuda::vector_bytes));
  return {.weights = weights,
          .strides = strides,
          .tensor_scales = tensor_scales,
          .aligned_runs = static_cast<int>(has_aligned_runs ? weights.k / run_size : 0),
          .aligned_blocks = static_cast<int>(has_aligned_blocks ? weights.k / block : 0),
          .result = result};
}

Result result_of(const MutableTensorView& view, int64_t first, const Bias& bias) {
  const cuda::Rows rows(view, view.rank() - 1);
  const int64_t size = size_of(view.dtype);
  return {.data = rows.base + (first * rows.stride),
          .stride = rows.stride / size,
          .dtype = view.dtype,
          .has_pairs = view.shape[view.rank() - 1] % 2 == 0 && rows.is_aligned(2 * size),
          .bias = bias};
}

MutableTensorView view_of(const Partial& partial) {
  return {partial.sums, DType::float32, {partial.rows * partial.parts * partial.terms, partial.n}};
}

}  // namespace tilewright::mx::on_cuda
