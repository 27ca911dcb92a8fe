// The exports that serve calls through PyTorch's dispatcher: whether a call needs it, and the check
// of an `out` that the operator itself will never see.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/exports.h"

namespace tilewright::python {
namespace {

/// Whether `test` holds for an item of the tuple, or of the tuples inside it. Arguments nest two
/// levels deep at most: an expert block holds the parts of MXTensors.
template <int levels = 2, class Test>
bool any_item(nb::handle tuple, Test test) {
  const Py_ssize_t size = PyTuple_Size(tuple.ptr());
  for (Py_ssize_t i = 0; i < size; ++i) {
    const nb::handle item = PyTuple_GetItem(tuple.ptr(), i);
    if constexpr (levels > 0) {
      if (PyTuple_CheckExact(item.ptr()) && any_item<levels - 1>(item, test)) return true;
    }
    if (test(item)) return true;
  }
  return false;
}

/// Whether the arguments can go straight to the dispatcher, with no direct attempt before it. They
/// can if one of them needs a gradient, and none is an array or an unusual tensor, which only the
/// direct attempt would know how to refuse.
bool goes_to_autograd(const nb::tuple& arguments) {
  const auto has_gradient = [](nb::handle item) {
    return is_torch_tensor(item) && needs_gradient(item);
  };
  const auto is_unusual = [](nb::handle item) {
    TensorView view;
    return is_torch_tensor(item) ? !view_torch_tensor(item, view)
                                 : PyObject_CheckBuffer(item.ptr()) != 0;
  };
  return any_item(arguments, has_gradient) && !any_item(arguments, is_unusual);
}

/// Where a traced tensor lies: its offset in bytes within its storage, dtype, shape and strides.
using Placement =
    std::tuple<std::uintptr_t, std::string_view, std::vector<int64_t>, std::vector<int64_t>>;

/// A view, never to be read, of a PyTorch tensor or of a `Placement`. A tensor that has none is
/// left for the operator to refuse.
std::optional<TensorView> view_at(nb::handle object) {
  if (!PyTuple_CheckExact(object.ptr())) {
    load_torch_for(object);
    TensorView view;
    return view_torch_tensor(object, view) ? std::optional(view) : std::nullopt;
  }
  const auto [offset, dtype, shape, strides] = nb::cast<Placement>(object);
  const auto* data = reinterpret_cast<const void*>(offset);  // NOLINT(*-no-int-to-ptr)
  return TensorView(data, dtype_from(dtype), Dims(shape), Dims(strides));
}

/// Refuses an `out` that overlaps itself or an input, in the words of the operator `op`. It may be
/// exactly the input called `in_place`. `inputs` holds pairs of a name and a tensor.
void check_out(std::string_view op, nb::handle out_object, const nb::list& inputs,
               std::string_view in_place) {
  const std::optional<TensorView> out = view_at(out_object);
  if (!out) return;
  const Checks check(op);
  check.writable({"out", *out}, {});
  for (const nb::handle pair : inputs) {
    const auto [name_object, tensor] = items_of<2>(pair);
    const auto* name = nb::cast<const char*>(name_object);
    const std::optional<TensorView> input = view_at(tensor);
    if (!input) continue;
    if (name == in_place) {
      check.writable({"out", *out}, {}, Argument{name, *input});
    } else {
      check.separate({"out", *out}, {name, *input});
    }
  }
}

const Exports exports([](nb::module_& module) {
  define(module, goes_to_autograd, "goes_to_autograd(arguments: tuple[object, ...]) -> bool");
  define(
      module, check_out,
      "check_out(op: str, out: Tensor | Placement, inputs: list[tuple[str, Tensor | Placement]], "
      "in_place: str) -> None");
});

}  // namespace
}  // namespace tilewright::python
