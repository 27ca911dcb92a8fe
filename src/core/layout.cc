// Arithmetic on shapes and strides.
#include "core/layout.h"

#include <cstdlib>
#include <utility>

namespace tilewright {

int64_t product(const Dims& dims) {
  int64_t result = 1;
  for (const int64_t extent : dims) result *= extent;
  return result;
}

Dims slice(const Dims& dims, int begin, int end) {
  return Dims(std::span(dims.begin() + begin, dims.begin() + end));
}

Dims without(const Dims& dims, int axis) {
  return joined(slice(dims, 0, axis), slice(dims, axis + 1, dims.size()));
}

Dims appended(Dims dims, int64_t value) {
  dims.push_back(value);
  return dims;
}

Dims joined(Dims left, const Dims& right) {
  for (const int64_t value : right) left.push_back(value);
  return left;
}

Dims all_axes(int rank) {
  Dims axes;
  for (int axis = 0; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

Dims axes_by_stride(const Dims& strides) {
  Dims order = all_axes(strides.size());
  const auto step = [&](int rank) { return std::abs(strides[static_cast<int>(order[rank])]); };
  // An insertion sort is stable and, unlike std::stable_sort, does not allocate.
  for (int next = 1; next < order.size(); ++next) {
    for (int i = next; i > 0 && step(i - 1) < step(i); --i) std::swap(order[i - 1], order[i]);
  }
  return order;
}

Dims unravel(int64_t flat, const Dims& shape) {
  Dims position = shape;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    position[axis] = flat % shape[axis];
    flat /= shape[axis];
  }
  return position;
}

bool has_dense_tail(const TensorView& view, int axes) {
  int64_t expected = 1;
  for (int axis = view.rank() - 1; axis >= view.rank() - axes; --axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != expected) return element_count(view) == 0;
    expected *= view.shape[axis];
  }
  return true;
}

bool is_same_view(const TensorView& left, const TensorView& right) {
  if (left.data != right.data || left.dtype != right.dtype || left.shape != right.shape) {
    return false;
  }
  for (int axis = 0; axis < left.rank(); ++axis) {
    if (left.shape[axis] > 1 && left.strides[axis] != right.strides[axis]) return false;
  }
  return true;
}

void coalesce(Dims& shape, Dims& strides) {
  Dims merged_shape;
  Dims merged_strides;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const int last = merged_shape.size() - 1;
    if (last >= 0 && merged_strides[last] == shape[axis] * strides[axis]) {
      merged_shape[last] *= shape[axis];
      merged_strides[last] = strides[axis];
    } else {
      merged_shape.push_back(shape[axis]);
      merged_strides.push_back(strides[axis]);
    }
  }
  shape = merged_shape;
  strides = merged_strides;
}

TensorView unbroadcast(TensorView view) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] > 1) view.shape[axis] = 1;
  }
  return view;
}

TensorView in_memory_order(const TensorView& view) {
  if (is_dense(view)) return {view.data, view.dtype, {element_count(view)}, view.device};
  TensorView result = permuted(view, axes_by_stride(view.strides));
  for (int axis = 0; axis < result.rank(); ++axis) {
    int64_t& stride = result.strides[axis];
    if (stride == 0) result.shape[axis] = 1;
    if (stride < 0) {
      result.data = advanced(result.data, (result.shape[axis] - 1) * stride * size_of(view.dtype));
      stride = -stride;
    }
  }
  coalesce(result.shape, result.strides);
  return result.rank() > 0 ? result : TensorView(result.data, view.dtype, {1}, view.device);
}

}  // namespace tilewright
