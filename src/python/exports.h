// What the families' export files share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "core/plan.h"
#include "core/reference.h"
#include "cuda/plan.h"
#include "python/call.h"

namespace tilewright::python {

/// A static one adds a family's functions to the module, so that no list of families is needed.
struct Exports {
  explicit Exports(void (*define)(nb::module_& module)) noexcept;

  void (*define)(nb::module_& module);
  const Exports* next;
};

/// Defines an operator. Its arguments may be any objects, None included: `Call` gives better
/// messages than a failed overload resolution would.
template <class Result, class... Handles>
void define_operator(nb::module_& module, const char* name, Result (*function)(Handles...)) {
  module.def(name, function, (static_cast<void>(sizeof(Handles)), nb::arg().none())...);
}

/// The fields of the summary, and its printed form as "text".
nb::dict to_python(const PlanSummary& summary);

using Override = std::optional<int64_t>;

/// The first GPU, or else an H100, with whatever the user has changed.
cuda::Gpu gpu_to_plan_for(Override multiprocessors, Override shared_memory);

nb::dict to_python(const cuda::PlanSummary& summary, const cuda::Gpu& gpu);

/// Pairs of float64: value, magnitude.
nb::bytes to_python(const Array<Sum>& sums);

}  // namespace tilewright::python
