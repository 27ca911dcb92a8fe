// Converts the arguments of a call from Python, and allocates its results.
#include "python/call.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "cpu/call.h"

namespace tilewright::python {
namespace {

std::string type_of(nb::handle object) { return nb::inst_name(object).c_str(); }

MutableTensorView as_mutable(const TensorView& view) {
  return {const_cast<void*>(view.data), view.dtype, view.shape, view.strides, view.device};
}

}  // namespace

void* TensorMemory::do_allocate(std::size_t bytes, std::size_t /*alignment*/) {
  const nb::gil_scoped_acquire gil;
  TensorView view;
  const Dims shape{static_cast<int64_t>(bytes)};
  const nb::handle tensor = tensors_.emplace_back(empty_like(op_, like_, shape, DType::uint8));
  if (!(like_.is_valid() ? view_torch_tensor(tensor, view)
                         : view_numpy_array(tensor, true, view))) {
    throw std::bad_alloc();
  }
  return as_mutable(view).data;
}

bool Call::needs_adapter(nb::handle tensor) {
  if (!recording_) recording_ = torch_is_recording();
  if (*recording_) return true;
  // Negation cannot change whether a value is finite, and a list is long enough to notice the test.
  return gradients_ == Gradients::refuse && is_lazily_negated(tensor);
}

bool Call::try_view(nb::handle object, bool writable, TensorView& view) {
  if (is_numpy_array(object)) return view_numpy_array(object, writable, view);
  if (!is_torch_tensor(object) || !view_torch_tensor(object, view)) return false;
  if (!first_tensor_.is_valid()) {
    first_tensor_ = object;
    if (view.device.kind == DeviceKind::cuda) {
      context_.stream = current_torch_stream(view.device.index);
      context_.scratch = &memory_.emplace(op_, object);
    }
  }
  if (writable) written_tensor_ = object;
  return true;
}

TensorView Call::view_of(Name name, nb::handle object, bool writable) {
  load_torch_for(object);
  TensorView view;
  const bool is_torch = is_torch_tensor(object);
  if (!(is_torch && needs_adapter(object)) && try_view(object, writable, view)) {
    if (is_torch && gradients_ == Gradients::refuse && !with_gradient_ && needs_gradient(object)) {
      with_gradient_ = name;
    }
    return view;
  }

  const nb::handle adapted = adapted_.emplace_back(adapter("adapt")(
      text(op_, ": ", name), object, writable, gradients_ == Gradients::refuse, Dims::max_rank));
  view = {};
  if (!try_view(adapted, writable, view)) {
    check_.fail<TypeError>(name, " must be a tensor with memory of its own, got one that PyTorch ",
                           "does not export, such as one inside vmap or grad");
  }
  return view;
}

void Call::leave_gradients_to_dispatcher() const {
  if (!with_gradient_) return;
  const std::string message = text(op_, ": ", *with_gradient_, " must not require a gradient");
  PyErr_SetString(adapter("NeedsDispatcher").ptr(), message.c_str());
  throw nb::python_error();
}

void Call::fail_for_lack_of_memory() const {
  PyErr_Format(PyExc_MemoryError, "%s: no memory for its temporary values", op_);
  throw nb::python_error();
}

TensorView Call::input(Name name, nb::handle object) {
  const TensorView view = view_of(name, object, /*writable=*/false);
  if (gradients_ == Gradients::refuse) {
    inputs_.reserve(4);  // enough for most operators
    inputs_.push_back({name, view});
  }
  return view;
}

std::optional<TensorView> Call::optional_input(Name name, nb::handle object) {
  return object.is_none() ? std::nullopt : std::optional(input(name, object));
}

bool Call::try_plain_input(nb::handle object, TensorView& view) const {
  return gradients_ == Gradients::ignore && recording_ == false && first_tensor_.is_valid() &&
         is_torch_tensor(object) && view_torch_tensor(object, view);
}

MutableTensorView Call::in_place(Name name, nb::handle object) {
  return as_mutable(view_of(name, object, /*writable=*/true));
}

Call::Output Call::given(nb::handle out, std::string_view replaceable) {
  const TensorView view = view_of("out", out, /*writable=*/true);
  if (with_gradient_) {
    // The dispatcher copies a new result into `out`, so the operator's own checks never see it.
    std::optional<Argument> replaced;
    for (const Input& input : inputs_) {
      if (input.name.base == replaceable) {
        replaced.emplace(Argument{input.name, input.view});
      } else {
        check_.separate({"out", view}, {input.name, input.view});
      }
    }
    check_.writable({"out", view}, {}, replaced);
  }
  return {nb::borrow(out), as_mutable(view)};
}

Call::Output Call::allocate(const ResultSpec& spec) {
  leave_gradients_to_dispatcher();
  nb::object object = empty_like(op_, first_tensor_, spec.shape, spec.dtype);
  TensorView view;
  if (!try_view(object, false, view)) view = view_of("out", object, false);
  Output out{std::move(object), as_mutable(view)};
  if (first_tensor_.is_valid() && out.view.device.kind == DeviceKind::cpu) {
    cpu::advise_huge_pages(out.view.data, byte_count(out.view));  // NumPy does so itself
  }
  return out;
}

int64_t Call::integer(const char* name, nb::handle object, int bits) const {
  const Py_ssize_t value = PyNumber_AsSsize_t(object.ptr(), PyExc_OverflowError);
  const bool failed = value == -1 && PyErr_Occurred() != nullptr;
  const bool overflowed = failed && PyErr_ExceptionMatches(PyExc_OverflowError) != 0;
  PyErr_Clear();
  if (failed && !overflowed)
    check_.fail<TypeError>(name, " must be an integer, got ", type_of(object));
  if (overflowed || value >> (bits - 1) != value >> 63) {
    check_.fail(name, " must fit in ", bits, " bits, got ", nb::repr(object).c_str());
  }
  return value;
}

double Call::number(const char* name, nb::handle object) const {
  double value = 0;
  if (!nb::try_cast(object, value)) {
    check_.fail<TypeError>(name, " must be a number, got ", type_of(object));
  }
  return value;
}

DType Call::dtype(const char* name, nb::handle object, DTypeSet allowed) const {
  if (const auto own = as_torch_dtype(object); own && allowed.contains(*own)) return *own;
  const auto given = nb::cast<std::string>(adapter("dtype_name")(object));
  const std::optional<DType> known = dtype_named(given);
  if (!known || !allowed.contains(*known)) {
    check_.fail<TypeError>(name, " must be ", allowed.text(), ", got ", given);
  }
  return *known;
}

int Call::position_among(const char* name, nb::handle object,
                         std::initializer_list<const char*> choices) const {
  std::string_view given;
  if (nb::try_cast(object, given)) {
    const auto* match = std::ranges::find(choices, given);
    if (match != choices.end()) return static_cast<int>(match - choices.begin());
  }
  std::string list;
  for (const char* choice : choices) list += text(list.empty() ? "'" : ", '", choice, "'");
  check_.fail(name, " must be one of ", list, ", got ", nb::repr(object).c_str());
}

}  // namespace tilewright::python
