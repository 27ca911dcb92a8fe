#include "core/reference.h"

#include "ops/finite/finite.h"

namespace tilewright::finite {

bool reference(std::span<const TensorView> tensors) {
  for (const TensorView& tensor : tensors) {
    for (const double value : to_doubles(tensor)) {
      if (std::isnan(value) || std::isinf(value)) return true;
    }
  }
  return false;
}

}  // namespace tilewright::finite
