// Turns each tensor of a list into one run of memory, and copies it only if it must.
#include "ops/finite/dense_list.h"

#include "core/layout.h"

namespace tilewright::finite {
namespace {

/// Sorts the axes into the order of memory. A broadcast tensor is returned as it is, because
/// sorting would drop its repeated elements, and each of them must count.
TensorView reordered(const TensorView& tensor) {
  if (is_dense(tensor)) return tensor;
  const TensorView sorted = in_memory_order(tensor);
  return element_count(sorted) == element_count(tensor) ? sorted : tensor;
}

}  // namespace

DenseList::DenseList(Staging& staging, std::span<const TensorView> tensors) {
  runs_.reserve(tensors.size());
  for (const TensorView& tensor : tensors) {
    const TensorView view = reordered(tensor);
    add(staging.input(view, view.rank()));
  }
}

DenseList::DenseList(Staging& staging, std::span<const MutableTensorView> tensors) {
  runs_.reserve(tensors.size());
  for (const MutableTensorView& tensor : tensors) {
    const TensorView view = reordered(tensor);
    add(staging.output(
        {const_cast<void*>(view.data), view.dtype, view.shape, view.strides, view.device},
        view.rank(), /*keep=*/true));
  }
}

void DenseList::add(const TensorView& dense) {
  runs_.push_back({const_cast<void*>(dense.data), byte_count(dense), dense.dtype});
}

}  // namespace tilewright::finite
