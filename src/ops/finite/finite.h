// non_finite_check, between the public function and the back ends.
#pragma once

#include <span>

#include "core/checks.h"
#include "tilewright/context.h"

namespace tilewright::finite {

inline constexpr const char* op_name = "non_finite_check";
inline constexpr DTypeSet scanned_dtypes = floats | DTypeSet{DType::float64};

void run_on_cpu(std::span<const TensorView> tensors, const MutableTensorView& out,
                const Context& context);

void run_on_cuda(std::span<const TensorView> tensors, const MutableTensorView& out,
                 const Context& context);

bool reference(std::span<const TensorView> tensors);

}  // namespace tilewright::finite
