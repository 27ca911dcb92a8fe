// Views and allocates NumPy arrays and PyTorch tensors, without linking to either library.
#include "python/frameworks.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/dtypes.h"
#include "core/layout.h"
#include "python/aligned_arrays.h"
#include "python/dlpack.h"

namespace tilewright::python {
namespace {

// These references are never given back: the interpreter may be gone when statics are destroyed.
struct {
  nb::handle module, empty, replaced_empty, ndarray, dtypes, dtype_codes, dtype_attribute;
} numpy;

struct {
  nb::handle tensor, parameter, is_recording, requires_grad_attribute, is_grad_enabled, is_neg,
      bump_version, new_empty, dtype, dtypes, dtype_codes, dtype_keyword;
  const dlpack::ExchangeTable* table = nullptr;
} torch;

nb::handle loaded_modules;  // sys.modules

nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

using dlpack::TypeCode;
constexpr auto dlpack_types = std::to_array<std::pair<dlpack::Type, DType>>({
    {{TypeCode::ieee_float, 32, 1}, DType::float32},
    {{TypeCode::ieee_float, 16, 1}, DType::float16},
    {{TypeCode::bfloat, 16, 1}, DType::bfloat16},
    {{TypeCode::ieee_float, 64, 1}, DType::float64},
    {{TypeCode::signed_integer, 8, 1}, DType::int8},
    {{TypeCode::signed_integer, 16, 1}, DType::int16},
    {{TypeCode::signed_integer, 32, 1}, DType::int32},
    {{TypeCode::signed_integer, 64, 1}, DType::int64},
    {{TypeCode::unsigned_integer, 8, 1}, DType::uint8},
    {{TypeCode::unsigned_integer, 16, 1}, DType::uint16},
    {{TypeCode::unsigned_integer, 32, 1}, DType::uint32},
    {{TypeCode::unsigned_integer, 64, 1}, DType::uint64},
    {{TypeCode::boolean, 8, 1}, DType::boolean},
    {{TypeCode::complex, 64, 1}, DType::complex64},
    {{TypeCode::complex, 128, 1}, DType::complex128},
    {{TypeCode::float8_e4m3fn, 8, 1}, DType::float8_e4m3fn},
    {{TypeCode::float8_e5m2, 8, 1}, DType::float8_e5m2},
    {{TypeCode::float8_e8m0fnu, 8, 1}, DType::float8_e8m0fnu},
    {{TypeCode::float4_e2m1fn, 4, 2}, DType::float4_e2m1fn_x2},
});

bool has_type(nb::handle object, nb::handle type) { return object.type().is(type); }

/// `like.new_empty(*shape, dtype=dtype)`, a microsecond sooner than through the adapter. If it
/// fails, the result is null.
nb::object new_torch_tensor(nb::handle like, const Dims& shape, DType dtype) {
  if (shape.size() == 0) return {};  // Such a shape has to be passed as a list.
  std::array<nb::object, Dims::max_rank> extents;
  std::array<PyObject*, Dims::max_rank + 2> arguments{like.ptr()};
  std::size_t count = 1;
  for (const int64_t extent : shape) {
    extents[count - 1] = nb::int_(extent);
    arguments[count] = extents[count - 1].ptr();
    ++count;
  }
  arguments[count] = PyDict_GetItem(torch.dtypes.ptr(), nb::int_(static_cast<int>(dtype)).ptr());
  if (arguments[count] == nullptr) return {};
  PyObject* tensor = PyObject_Vectorcall(torch.new_empty.ptr(), arguments.data(), count,
                                         torch.dtype_keyword.ptr());
  if (tensor == nullptr) PyErr_Clear();  // the adapter will say why, in the operator's terms
  return nb::steal(tensor);
}

/// If it fails, the result is null.
nb::object new_numpy_array(const Dims& shape, DType dtype) {
  PyObject* known = PyDict_GetItem(numpy.dtypes.ptr(), nb::int_(static_cast<int>(dtype)).ptr());
  return known != nullptr ? new_aligned_array(shape, known) : nb::object();
}

}  // namespace

DType dtype_from(std::string_view name) {
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype) throw nb::type_error("no such dtype");
  return *dtype;
}

void load_adapter() {
  loaded_modules = nb::borrow(PyImport_GetModuleDict()).release();
  numpy.module = nb::module_::import_("tilewright._adapter").release();
  numpy.empty = adapter("empty").release();
  numpy.ndarray = nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  numpy.dtype_attribute = interned("dtype");
  nb::dict codes;
  nb::dict by_code;
  for (const auto [name, dtype] : nb::cast<nb::dict>(adapter("NUMPY_DTYPES"))) {
    const nb::int_ code(static_cast<int>(dtype_from(nb::cast<std::string_view>(name))));
    codes[dtype] = code;
    by_code[code] = dtype;
  }
  numpy.dtype_codes = codes.release();
  numpy.dtypes = by_code.release();
  load_numpy_functions();
}

nb::object adapter(const char* name) { return numpy.module.attr(name); }

nb::object empty_like(const char* op, nb::handle like, const Dims& shape, DType dtype) {
  if (!allocation_is_replaced()) {
    nb::object result =
        like.is_valid() ? new_torch_tensor(like, shape, dtype) : new_numpy_array(shape, dtype);
    if (result.is_valid()) return result;
  }
  nb::list extents;
  for (const int64_t extent : shape) extents.append(extent);
  const nb::handle empty = allocation_is_replaced() ? numpy.replaced_empty : numpy.empty;
  return empty(op, like.is_valid() ? like : nb::none(), extents, name_of(dtype));
}

void allocate_with(nb::handle empty) {
  std::exchange(numpy.replaced_empty, empty.is_none() ? nb::handle() : empty.inc_ref()).dec_ref();
}

bool allocation_is_replaced() { return numpy.replaced_empty.is_valid(); }

bool is_numpy_array(nb::handle object) { return has_type(object, numpy.ndarray); }

bool view_numpy_array(nb::handle array, bool writable, TensorView& view) {
  PyObject* code =
      PyDict_GetItem(numpy.dtype_codes.ptr(), nb::getattr(array, numpy.dtype_attribute).ptr());
  if (code == nullptr) return false;

  // We ask for no format string, because NumPy then exports any dtype, even those of ml_dtypes.
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  bool usable = buffer.ndim <= Dims::max_rank && (!writable || buffer.readonly == 0);
  view.data = buffer.buf;
  view.dtype = static_cast<DType>(PyLong_AsLong(code));
  for (int axis = 0; usable && axis < buffer.ndim; ++axis) {
    usable = buffer.shape[axis] <= 1 || buffer.strides[axis] % buffer.itemsize == 0;
    view.shape.push_back(buffer.shape[axis]);
    view.strides.push_back(buffer.strides[axis] / buffer.itemsize);
  }
  PyBuffer_Release(&buffer);
  return usable;
}

void load_torch_for(nb::handle object) {
  if (torch.table != nullptr || is_numpy_array(object)) return;
  if (adapter("is_torch_tensor")(object).ptr() != Py_True) return;
  const nb::object hooks = adapter("torch_hooks")();
  const auto hook = [&](const char* name) { return nb::object(hooks.attr(name)).release(); };
  const auto* table = static_cast<const dlpack::ExchangeTable*>(
      PyCapsule_GetPointer(hook("exchange_table").ptr(), dlpack::exchange_capsule));
  if (table == nullptr) throw nb::python_error();
  while (table != nullptr && table->major != dlpack::major_version) table = table->older;
  if (table == nullptr || table->view_of_object == nullptr) {
    throw nb::type_error("tilewright needs DLPack 1, which this PyTorch does not offer");
  }
  nb::dict by_code;
  nb::dict codes;
  for (const auto [name, dtype] : nb::cast<nb::dict>(hooks.attr("dtypes"))) {
    const nb::int_ code(static_cast<int>(dtype_from(nb::cast<std::string_view>(name))));
    by_code[code] = dtype;
    codes[dtype] = code;
  }
  torch = {.tensor = hook("tensor"),
           .parameter = hook("parameter"),
           .is_recording = hook("is_recording"),
           .requires_grad_attribute = interned("requires_grad"),
           .is_grad_enabled = hook("is_grad_enabled"),
           .is_neg = hook("is_neg"),
           .bump_version = hook("bump_version"),
           .new_empty = hook("new_empty"),
           .dtype = nb::object(nb::module_::import_("torch").attr("dtype")).release(),
           .dtypes = by_code.release(),
           .dtype_codes = codes.release(),
           .dtype_keyword = nb::make_tuple(nb::steal(interned("dtype"))).release(),
           .table = table};
}

void follow_torch_threads() {
  thread_local bool follows = false;
  if (follows) return;
  static const nb::handle name = interned("torch");
  const nb::handle module = PyDict_GetItem(loaded_modules.ptr(), name.ptr());
  if (!module.is_valid()) return;
  // Calling get_num_threads makes PyTorch set this thread's number. The function is missing while
  // PyTorch is still being imported.
  const nb::object get_num_threads = nb::getattr(module, "get_num_threads", nb::none());
  follows = !get_num_threads.is_none();
  if (follows) get_num_threads();
}

bool is_torch_tensor(nb::handle object) {
  return has_type(object, torch.tensor) || has_type(object, torch.parameter);
}

std::optional<DType> as_torch_dtype(nb::handle object) {
  if (!has_type(object, torch.dtype)) return std::nullopt;
  PyObject* code = PyDict_GetItem(torch.dtype_codes.ptr(), object.ptr());
  return code != nullptr ? std::optional(static_cast<DType>(PyLong_AsLong(code))) : std::nullopt;
}

bool view_torch_tensor(nb::handle tensor, TensorView& view) {
  dlpack::Tensor exported{};
  if (torch.table->view_of_object(tensor.ptr(), &exported) != 0) {
    PyErr_Clear();  // the adapter will say why, in the operator's terms
    return false;
  }
  const auto* type =
      std::ranges::find(dlpack_types, exported.type, &std::pair<dlpack::Type, DType>::first);
  const bool on_gpu = exported.device_type == dlpack::cuda;
  const bool on_cpu =
      exported.device_type == dlpack::cpu || exported.device_type == dlpack::pinned_host;
  if (type == dlpack_types.end() || exported.rank > Dims::max_rank || !(on_cpu || on_gpu))
    return false;

  view.data = advanced(exported.data, static_cast<int64_t>(exported.byte_offset));
  view.dtype = type->second;
  view.device = on_gpu ? Device{DeviceKind::cuda, exported.device_id} : Device{};
  for (int axis = 0; axis < exported.rank; ++axis) {
    view.shape.push_back(exported.shape[axis]);
    view.strides.push_back(exported.strides[axis]);
  }
  return true;
}

void* current_torch_stream(int device) {
  void* stream = nullptr;
  if (torch.table->current_stream(dlpack::cuda, device, &stream) != 0) throw nb::python_error();
  return stream;
}

void prefetch_object(nb::handle object) {
  __builtin_prefetch(object.ptr());
  __builtin_prefetch(object.ptr() + 1);
}

void prefetch_metadata(nb::handle object) {
  if (!is_torch_tensor(object)) return;
  // The first field points at the tensor's metadata. That of a storage, its own or a neighbour's,
  // tends to lie beside it on the heap. If either ever changes, this merely stops helping.
  // It makes a check of many small tensors about 1.2 times as fast.
  const auto metadata = read<std::intptr_t>(object.ptr() + 1);
  for (std::intptr_t offset = -128; offset < 384; offset += 64) {
    __builtin_prefetch(
        reinterpret_cast<const void*>(metadata + offset));  // NOLINT(*-no-int-to-ptr)
  }
}

bool torch_is_recording() { return torch.is_recording().ptr() == Py_True; }

bool needs_gradient(nb::handle tensor) {
  return nb::getattr(tensor, torch.requires_grad_attribute).ptr() == Py_True &&
         torch.is_grad_enabled().ptr() == Py_True;
}

bool is_lazily_negated(nb::handle tensor) { return torch.is_neg(tensor).ptr() == Py_True; }

void bump_version(nb::handle tensor) { torch.bump_version(tensor); }

}  // namespace tilewright::python
