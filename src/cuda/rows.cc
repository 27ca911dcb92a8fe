// Builds `Rows` from a view, merging axes so that kernels divide as seldom as possible.
#include "cuda/rows.h"

#include "core/layout.h"

namespace tilewright::cuda {

Rows::Rows(const TensorView& view, int axes)
    : base(static_cast<char*>(const_cast<void*>(view.data))) {
  Dims shape = slice(view.shape, 0, axes);
  Dims strides = slice(view.strides, 0, axes);
  coalesce(shape, strides);
  if (product(shape) <= 1) return;
  const int64_t size = size_of(view.dtype);
  stride = strides[0] * size;
  for (int axis = shape.size() - 1; axis > 0; --axis) {
    inner[inner_axes++] = {shape[axis], strides[axis] * size};
  }
}

bool Rows::is_aligned(int64_t bytes) const {
  int64_t steps = stride;
  for (int axis = 0; axis < inner_axes; ++axis) steps |= inner[axis].stride;
  return tilewright::is_aligned(base, bytes) && steps % bytes == 0;
}

}  // namespace tilewright::cuda
