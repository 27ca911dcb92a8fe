// The specification of non_finite_check, and of gradient_report's counts and norm.
#include "core/reference.h"

#include <algorithm>

#include "ops/finite/gradients.h"
#include "ops/finite/non_finite_check.h"

namespace tilewright::finite {

bool reference(std::span<const TensorView> tensors) {
  for (const TensorView& tensor : tensors) {
    for (const double value : to_doubles(tensor)) {
      if (std::isnan(value) || std::isinf(value)) return true;
    }
  }
  return false;
}

Counts reference_counts(const TensorView& tensor) {
  const Array<double> values = to_doubles(tensor);
  return {std::ranges::count_if(values, [](double value) { return std::isnan(value); }),
          std::ranges::count_if(values, [](double value) { return std::isinf(value); })};
}

double reference_norm(std::span<const TensorView> tensors, double norm_type) {
  double largest = 0;
  for (const TensorView& tensor : tensors) {
    for (const double value : to_doubles(tensor)) {
      if (std::isnan(value)) return value;
      largest = std::max(largest, std::abs(value));
    }
  }
  if (largest == 0 || std::isinf(largest) || std::isinf(norm_type)) return largest;
  double sum = 0;
  for (const TensorView& tensor : tensors) {
    for (const double value : to_doubles(tensor)) {
      sum += std::pow(std::abs(value) / largest, norm_type);
    }
  }
  return largest * std::pow(sum, 1 / norm_type);
}

}  // namespace tilewright::finite
