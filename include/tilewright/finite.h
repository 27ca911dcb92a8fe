// Operators on lists of gradients: finding NaNs and infinities, norms, unscaling and clipping.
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

/// The outputs that count each tensor's NaNs and infinities. Both are int64, with one element for
/// each tensor.
struct NonFiniteCounts {
  MutableTensorView nan_count;
  MutableTensorView inf_count;
};

/// In one pass, writes the counts, and writes the norm of all the elements together to `norm`
/// (float64, shape []). `norm_type` is the norm's order: any positive number, or infinity.
///
/// No intermediate value overflows or underflows. The norm is NaN if any element is NaN, and
/// otherwise infinite if any element is infinite. The list is as for `non_finite_check`.
void gradient_report(std::span<const TensorView> tensors, const MutableTensorView& norm,
                     const NonFiniteCounts& counts, double norm_type = 2,
                     const Context& context = {});

/// In one pass, multiplies every tensor in place by `inv_scale` (float32, shape []) and counts the
/// NaNs and infinities among the products, so an element that overflows is counted. The tensors
/// must share no elements.
void check_and_unscale(std::span<const MutableTensorView> tensors, const TensorView& inv_scale,
                       const NonFiniteCounts& counts, const Context& context = {});

/// Multiplies every tensor in place by min(1, max_norm / (norm + 1e-6)), where `norm` is float64 of
/// shape []. The tensors must share no elements.
void clip_to_norm(std::span<const MutableTensorView> tensors, const TensorView& norm,
                  double max_norm, const Context& context = {});

}  // namespace tilewright
