// Rearranging views. Nothing here touches the data.
#pragma once

#include <cstddef>
#include <type_traits>

#include "core/arithmetic.h"
#include "tilewright/tensor.h"

namespace tilewright {

int64_t product(const Dims& dims);

/// Entries [begin, end).
Dims slice(const Dims& dims, int begin, int end);
Dims without(const Dims& dims, int axis);
Dims appended(Dims dims, int64_t value);
Dims joined(Dims left, const Dims& right);

/// The axis numbers 0, 1, ..., rank - 1.
Dims all_axes(int rank);

/// The axis numbers, from the largest absolute stride to the smallest. Loops nested in this order
/// walk memory in sequence.
Dims axes_by_stride(const Dims& strides);

/// The position of row-major element number `flat`.
Dims unravel(int64_t flat, const Dims& shape);

inline int64_t element_count(const TensorView& view) { return product(view.shape); }
inline int64_t byte_count(const TensorView& view) {
  return element_count(view) * size_of(view.dtype);
}

/// Whether the last `axes` axes are row-major without gaps.
bool has_dense_tail(const TensorView& view, int axes);
inline bool is_dense(const TensorView& view) { return has_dense_tail(view, view.rank()); }

/// Whether both views name the same elements in the same order.
bool is_same_view(const TensorView& left, const TensorView& right);

/// Merges axes as far as the strides allow, keeping the same elements in the same order.
void coalesce(Dims& shape, Dims& strides);

/// A view of the same set of elements in the order of their addresses: its strides are positive and
/// decreasing, and it has no broadcast axes.
TensorView in_memory_order(const TensorView& view);

/// Keeps only the first position along each broadcast axis.
TensorView unbroadcast(TensorView view);

template <class Void>
Void* advanced(Void* address, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(address) + bytes;
}

/// Keeps the axes that `order` lists, in that order. Any other axis is fixed at position 0.
template <class Void>
BasicTensorView<Void> permuted(const BasicTensorView<Void>& view, const Dims& order) {
  BasicTensorView<Void> result(view.data, view.dtype, order, order, view.device);
  for (int axis = 0; axis < order.size(); ++axis) {
    result.shape[axis] = view.shape[static_cast<int>(order[axis])];
    result.strides[axis] = view.strides[static_cast<int>(order[axis])];
  }
  return result;
}

/// Keeps the first `length` positions of the last axis.
template <class Void>
BasicTensorView<Void> narrowed(BasicTensorView<Void> view, int64_t length) {
  view.shape[view.rank() - 1] = length;
  return view;
}

}  // namespace tilewright
