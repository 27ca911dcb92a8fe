// The parts of `Dims` and of tensor views that are not inline.
#include "tilewright/tensor.h"

#include <algorithm>

#include "core/text.h"
#include "tilewright/error.h"

namespace tilewright {

Dims::Dims(std::span<const std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::throw_too_many_axes() {
  throw ValueError(text("a tensor may have at most ", max_rank, " axes"));
}

bool operator==(const Dims& left, const Dims& right) { return std::ranges::equal(left, right); }

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  // The stride is unsigned so that an absurd shape wraps around harmlessly. The operator's checks
  // refuse such a shape later.
  std::uint64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(shape[axis]);
  }
  return strides;
}

}  // namespace tilewright
