#pragma once

#include <span>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Writes 1.0 to `out` (float32, shape [1]) if any element of any tensor is NaN or infinite, and
/// 0.0 otherwise.
///
/// The list may be empty, and may mix float64, float32, float16 and bfloat16.
void non_finite_check(std::span<const TensorView> tensors, const MutableTensorView& out,
                      const Context& context = {});

/// Where each tensor's numbers of NaNs and of infinities go. Both are int64, one for each tensor.
struct NonFiniteCounts {
  MutableTensorView nan_count;
  MutableTensorView inf_count;
};

/// In one pass, writes the counts, and to `norm` (float64, shape []) the norm of all the elements
/// together. `norm_type` is its order: any positive number, or infinity.
///
/// No intermediate value overflows or underflows. The norm is NaN if an element is, and otherwise
/// infinite if an element is. Takes the lists that `non_finite_check` takes.
void gradient_report(std::span<const TensorView> tensors, const MutableTensorView& norm,
                     const NonFiniteCounts& counts, double norm_type = 2,
                     const Context& context = {});

/// In one pass, multiplies every tensor in place by `inv_scale` (float32, shape []) and writes the
/// counts of the products, so an element that overflows is counted. The tensors share no elements.
void check_and_unscale(std::span<const MutableTensorView> tensors, const TensorView& inv_scale,
                       const NonFiniteCounts& counts, const Context& context = {});

/// Multiplies every tensor in place by min(1, max_norm / (norm + 1e-6)), where `norm` is float64 of
/// shape []. The tensors share no elements.
void clip_to_norm(std::span<const MutableTensorView> tensors, const TensorView& norm,
                  double max_norm, const Context& context = {});

}  // namespace tilewright
