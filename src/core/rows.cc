// Finds the address of a row from its number.
#include "core/rows.h"

namespace tilewright {

RowOffsets::RowOffsets(const TensorView& view, int axes) {
  Dims shape = slice(view.shape, 0, axes);
  Dims strides = slice(view.strides, 0, axes);
  coalesce(shape, strides);
  if (shape.size() == 0) return;
  for (int axis = 0; axis < shape.size(); ++axis) strides[axis] *= size_of(view.dtype);
  const int last = shape.size() - 1;
  run_ = shape[last];
  stride_ = strides[last];
  outer_shape_ = slice(shape, 0, last);
  outer_strides_ = slice(strides, 0, last);
}

int64_t RowOffsets::nested(int64_t row) const {
  int64_t offset = row % run_ * stride_;
  row /= run_;
  for (int axis = outer_shape_.size() - 1; axis > 0; --axis) {
    offset += row % outer_shape_[axis] * outer_strides_[axis];
    row /= outer_shape_[axis];
  }
  return offset + (row * outer_strides_[0]);
}

}  // namespace tilewright
