// The CPU's general copy, which stages tensors that kernels cannot use in their own layout.
#pragma once

#include "core/arithmetic.h"
#include "tilewright/tensor.h"

namespace tilewright::cpu {

/// Copies between two views of one shape and dtype that share no memory.
void copy_strided(const TensorView& from, const MutableTensorView& to, int64_t workers);

}  // namespace tilewright::cpu
