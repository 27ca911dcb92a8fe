// How a family of operators adds its functions to the extension, and the conversions that several
// families need.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>

#include "core/plan.h"
#include "core/reference.h"
#include "cuda/plan.h"
#include "python/call.h"

namespace tilewright::python {

/// Each export file holds a static object of this type, which adds that file's functions to the
/// module. No list of the files is needed.
struct Exports {
  explicit Exports(void (*define)(nb::module_& module)) noexcept;

  void (*define)(nb::module_& module);
  const Exports* next;
};

/// A function's Python signature, such as "add(x: Tensor, y: Tensor) -> Tensor". The types are
/// those of tilewright/_types.py. tools/write_stub.py collects the signatures into _core.pyi.
template <std::size_t arity>
struct Signature {
  consteval Signature(const char* signature) : text(signature) {
    if (std::ranges::count(text, ':') != arity) {
      throw std::logic_error("the signature must annotate each parameter of the C++ function");
    }
  }

  std::string_view text;
};

/// `signature` as nanobind wants it: a `def` whose parameters are positional only.
std::string positional_definition(std::string_view signature);

/// Adds a function to the module. An `nb::handle` parameter accepts any object, None included,
/// because `Call` explains a wrong argument better than nanobind's overload resolution would.
template <class Result, class... Parameters>
void define(nb::module_& module, Result (*function)(Parameters...),
            Signature<sizeof...(Parameters)> signature) {
  const std::string name(signature.text.substr(0, signature.text.find('(')));
  module.def(name.c_str(), function, nb::sig(positional_definition(signature.text).c_str()),
             (static_cast<void>(sizeof(Parameters)), nb::arg().none())...);
}

/// The items of a tuple that the package itself has built, for a structured binding to name. The
/// tuple keeps them alive.
template <std::size_t count>
std::array<nb::handle, count> items_of(nb::handle tuple) {
  std::array<nb::handle, count> items;
  for (std::size_t i = 0; i < count; ++i) {
    items[i] = PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(i));
    if (!items[i].is_valid()) throw nb::python_error();
  }
  return items;
}

inline std::optional<int64_t> optional_integer(const Call& call, const char* name,
                                               nb::handle object) {
  return object.is_none() ? std::nullopt : std::optional(call.integer(name, object));
}

/// The fields of the summary, and its printed form as "text".
nb::dict to_python(const PlanSummary& summary);

/// A property of the GPU that the user of `tilewright plan` may replace.
using Override = std::optional<int64_t>;

/// The first GPU, or an H100 if there is none, with the user's replacements applied.
cuda::Gpu gpu_to_plan_for(Override multiprocessors, Override shared_memory);

nb::dict to_python(const cuda::PlanSummary& summary, const cuda::Gpu& gpu);

/// A reference's result as two float64 for each element: its value, and the sum of its terms'
/// magnitudes, from which a tolerance follows.
nb::bytes to_python(const Array<Sum>& sums);

}  // namespace tilewright::python
