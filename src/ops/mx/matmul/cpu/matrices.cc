// Reads the biases and tensor scales that belong to a product's weights.
#include "ops/mx/matmul/cpu/matrices.h"

#include <cmath>
#include <limits>

namespace tilewright::mx::on_cpu {
namespace {

std::optional<TensorView> with_group_axis(std::optional<TensorView> view) {
  if (view && view->rank() == 1) {
    view->shape = {1, view->shape[0]};
    view->strides = {0, view->strides[0]};
  }
  return view;
}

}  // namespace

Matrices::Matrices(cpu::Call& call, const MXTensor& tensor, const std::optional<TensorView>& bias)
    : call_(call),
      rows_(call, tensor),
      n_(tensor.data.shape[tensor.data.rank() - 2]),
      k_(logical_shape(tensor)[tensor.data.rank() - 1]),
      bias_(with_group_axis(bias)),
      tensor_scale_(with_group_axis(row_scales(tensor))) {}

std::optional<float> Matrices::least_differing_scale() const {
  if (!tensor_scale_ || tensor_scale_->strides[1] == 0) return std::nullopt;
  const auto scale_at = [&view = *tensor_scale_](int64_t group, int64_t row) {
    const int64_t offset = (group * view.strides[0]) + (row * view.strides[1]);
    return tilewright::read<float>(advanced(view.data, offset * bytes_of<float>));
  };
  bool differ = false;
  float least = std::numeric_limits<float>::infinity();
  for (int64_t group = 0; group < tensor_scale_->shape[0]; ++group) {
    for (int64_t row = 0; row < n_; ++row) {
      const float scale = scale_at(group, row);
      differ = differ || scale != scale_at(group, 0);
      if (scale != 0) least = std::min(least, std::abs(scale));
    }
  }
  return differ ? std::optional(least) : std::nullopt;
}

// This accepts any strides, so the table needs no dense copy, which would include groups that have
// no rows.
const float* Matrices::read(const std::optional<TensorView>& table, int64_t group, Range rows,
                            float* memory) const {
  if (!table) return nullptr;
  constexpr int64_t piece = 64;
  with_float_type(table->dtype, [&]<class T>() {
    const int64_t step = table->strides[1] * bytes_of<T>;
    const int64_t first = (group * table->strides[0] * bytes_of<T>)+(rows.begin * step);
    const auto widen = call_.kernels<RowKernels>().widen;
    if (step == bytes_of<T>)
      return widen({table->dtype, advanced(table->data, first), rows.size()}, memory);
    for (int64_t done = 0; done < rows.size(); done += piece) {
      const int64_t count = std::min(piece, rows.size() - done);
      T dense[piece];
      for (int64_t i = 0; i < count; ++i) {
        dense[i] = tilewright::read<T>(advanced(table->data, first + ((done + i) * step)));
      }
      widen({table->dtype, dense, count}, memory + done);
    }
  });
  return memory;
}

}  // namespace tilewright::mx::on_cpu
