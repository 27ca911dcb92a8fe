// Decides which tensors need a dense copy, and makes the copies.
#include "core/staging.h"

#include "core/layout.h"

namespace tilewright {
namespace {

bool is_usable(const TensorView& view, int dense_axes) {
  return has_dense_tail(view, dense_axes) && is_addressable(view);
}

/// A view for an empty tensor. Its own data may be null, but drivers still compute the addresses of
/// its rows, so every row is placed at `address`.
MutableTensorView without_strides(const TensorView& view, void* address) {
  MutableTensorView empty(address, view.dtype, view.shape, view.device);
  for (int axis = 0; axis < view.rank(); ++axis) empty.strides[axis] = 0;
  return empty;
}

}  // namespace

MutableTensorView absent_tensor() {
  MutableTensorView view;
  while (view.rank() < Dims::max_rank) {
    view.shape.push_back(1);
    view.strides.push_back(0);
  }
  return view;
}

bool is_addressable(const TensorView& view) {
  return view.device.kind == DeviceKind::cpu || is_aligned(view.data, size_of(view.dtype));
}

MutableTensorView Staging::take_like(const TensorView& view) {
  return {scratch_.take<std::byte>(element_count(view), size_of(view.dtype)), view.dtype,
          view.shape, view.device};
}

TensorView Staging::input(const TensorView& view, int dense_axes) {
  if (element_count(view) == 0) return without_strides(view, this);
  if (is_usable(view, dense_axes)) return view;

  // Leading axes that are broadcast stay broadcast in the copy. The gradient of a sum, for example,
  // then needs room for one row and not for a whole tensor.
  const auto is_broadcast = [&](int axis) {
    return axis < view.rank() - dense_axes && view.strides[axis] == 0;
  };
  TensorView distinct = view;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (is_broadcast(axis)) distinct.shape[axis] = 1;
  }
  MutableTensorView dense = take_like(distinct);
  copy(distinct, dense);
  dense.shape = view.shape;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (is_broadcast(axis)) dense.strides[axis] = 0;
  }
  return dense;
}

MutableTensorView Staging::output(const MutableTensorView& view, int dense_axes, bool keep) {
  if (element_count(view) == 0) return without_strides(view, this);
  if (is_usable(view, dense_axes)) return view;
  const MutableTensorView stand_in = separate_output(view);
  if (keep) copy(view, stand_in);
  return stand_in;
}

MutableTensorView Staging::separate_output(const MutableTensorView& view) {
  const MutableTensorView stand_in = take_like(view);
  staged_outputs_.push_back({stand_in, view});
  return stand_in;
}

TensorView Staging::optional_input(const std::optional<TensorView>& view, int dense_axes) {
  return view ? input(*view, dense_axes) : absent_tensor();
}

MutableTensorView Staging::optional_output(const std::optional<MutableTensorView>& view,
                                           int dense_axes) {
  return view ? output(*view, dense_axes) : absent_tensor();
}

}  // namespace tilewright
