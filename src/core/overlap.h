// Whether views share memory. Interleaved views that share none, such as two column ranges of one
// matrix, are told apart exactly.
#pragma once

#include "tilewright/tensor.h"

namespace tilewright {

// The question is NP-hard, so both functions give up after a million steps and answer true. Slices,
// flips and transposes of one array take a few steps.

bool may_overlap(const TensorView& left, const TensorView& right);

/// Whether two positions of the view name the same element.
bool may_overlap_itself(const TensorView& view);

}  // namespace tilewright
