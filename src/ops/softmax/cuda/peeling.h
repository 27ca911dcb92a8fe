// When the softmax kernels can move 16 bytes at once in rows that are not aligned.
//
// They *peel* such a row: the elements before its first aligned address are its *head*, whole packs
// follow, and the rest is its *tail*. The head and the tail are moved one element to a thread.
#pragma once

#include "cuda/constants.h"
#include "tilewright/tensor.h"

namespace tilewright::softmax::on_cuda {

/// The elements in a pack of a peeled row. It is 1 if heads and tails would be much of the row.
inline int peeled_pack_size(DType dtype, int64_t width) {
  constexpr int64_t min_packs = 16;
  const int64_t size = cuda::vector_bytes / size_of(dtype);
  return width >= min_packs * size ? static_cast<int>(size) : 1;
}

/// Whether two tensors of one shape and dtype have the same head in every row.
inline bool are_in_step(const TensorView& a, const TensorView& b) {
  std::uintptr_t differences =
      reinterpret_cast<std::uintptr_t>(a.data) - reinterpret_cast<std::uintptr_t>(b.data);
  for (int axis = 0; axis < a.rank(); ++axis) {
    const int64_t bytes = (a.strides[axis] - b.strides[axis]) * size_of(a.dtype);
    if (a.shape[axis] > 1) differences |= static_cast<std::uintptr_t>(bytes);
  }
  return differences % cuda::vector_bytes == 0;
}

}  // namespace tilewright::softmax::on_cuda
