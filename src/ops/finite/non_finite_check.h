// non_finite_check, between the public function and the back ends.
#pragma once

#include <functional>
#include <span>

#include "core/checks.h"
#include "ops/back_ends.h"
#include "ops/finite/scan_list.h"
#include "tilewright/context.h"

namespace tilewright::finite {

inline constexpr const char* op_name = "non_finite_check";
inline constexpr DTypeSet scanned_dtypes = floats | DTypeSet{DType::float64};

/// How many tensors at the start of a list have been scanned, and whether any held a NaN or an Inf.
struct Progress {
  std::size_t tensors = 0;
  bool found = false;
};

/// Calls `add_next`, on this thread, until it adds no tensor and returns false, or the list is
/// full. Meanwhile another thread scans, as taking a view costs half as much as reading a page.
/// It does nothing unless the list has begun on a CPU, and there is such a thread.
Progress scan_while_adding(ScanList& list, const std::function<bool()>& add_next,
                           const Context& context);

/// Finishes a non_finite_check of the list, and skips the tensors that `done` covers.
void scan(ScanList& list, Progress done, const MutableTensorView& out, const Context& context);

void run(cpu::Call& call, const ScanList& list, Progress done, const MutableTensorView& out);
void run(cuda::Call& call, const ScanList& list, Progress done, const MutableTensorView& out);

bool reference(std::span<const TensorView> tensors);

}  // namespace tilewright::finite
