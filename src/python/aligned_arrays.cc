// Aligns arrays through NumPy's hook for allocators (NEP 49). The few declarations that it needs
// are part of NumPy's stable binary interface, so the extension builds without NumPy's headers.
#include "python/aligned_arrays.h"

#include <algorithm>
#include <array>

#include "core/layout.h"

namespace tilewright::python {
namespace {

namespace nb = nanobind;
using std::size_t;

/// NumPy's PyDataMem_Handler. An array keeps the handler that made it, to resize and free it.
struct Handler {
  std::array<char, 127> name;
  std::uint8_t version;
  void* context;
  void* (*allocate)(void* context, size_t bytes);
  void* (*allocate_zeros)(void* context, size_t count, size_t size);
  void* (*reallocate)(void* context, void* data, size_t bytes);
  void (*release)(void* context, void* data, size_t bytes);
};

constexpr const char* handler_capsule = "mem_handler";

// These references are never given back, because arrays may outlive the module.
struct {
  PyObject* (*empty)(int rank, const std::intptr_t* shape, PyObject* stolen_dtype, int by_columns);
  PyObject* (*set_handler)(PyObject* capsule);  ///< For this thread; returns the one before.
  nb::handle default_capsule;
  nb::handle aligned_capsule;
  const Handler* default_handler;
} numpy;

// ---- The aligned handler. It pads the default one's blocks, and so keeps its cache of small
// blocks and its huge pages.

/// It lies just before an array's data.
struct Header {
  void* block;
  size_t bytes;  ///< Of the data.
};

constexpr int64_t alignment = 64;
constexpr size_t padding = sizeof(Header) + alignment;

Header header_of(const void* data) { return read<Header>(advanced(data, -bytes_of<Header>)); }

void* allocate(void* /*context*/, size_t bytes) {
  void* block = numpy.default_handler->allocate(numpy.default_handler->context, bytes + padding);
  if (block == nullptr) return nullptr;
  const int64_t start = reinterpret_cast<std::intptr_t>(block);
  void* data = advanced(block, round_up(start + bytes_of<Header>, alignment) - start);
  write(advanced(data, -bytes_of<Header>), Header{block, bytes});
  return data;
}

void* allocate_zeros(void* context, size_t count, size_t size) {
  void* data = allocate(context, count * size);
  return data != nullptr ? std::memset(data, 0, count * size) : nullptr;
}

void release(void* /*context*/, void* data, size_t /*bytes*/) {
  if (data == nullptr) return;
  const Header header = header_of(data);
  numpy.default_handler->release(numpy.default_handler->context, header.block,
                                 header.bytes + padding);
}

void* reallocate(void* context, void* data, size_t bytes) {
  void* moved = allocate(context, bytes);
  if (moved == nullptr || data == nullptr) return moved;
  std::memcpy(moved, data, std::min(bytes, header_of(data).bytes));
  release(context, data, 0);
  return moved;
}

constexpr Handler aligned_handler{{"tilewright_aligned"}, 1,          nullptr, allocate,
                                  allocate_zeros,         reallocate, release};

template <class T>
const T* contents_of(nb::handle capsule, const char* name) {
  const void* contents = PyCapsule_GetPointer(capsule.ptr(), name);
  if (contents == nullptr) throw nb::python_error();
  return static_cast<const T*>(contents);
}

}  // namespace

void load_numpy_functions() {
  // The table belongs to the compiled module, whose name differs between NumPy 1 and 2.
  const nb::object module = nb::module_::import_("numpy").attr("empty").attr("__self__");
  void* const* table = contents_of<void*>(module.attr("_ARRAY_API"), nullptr);
  numpy.empty = reinterpret_cast<decltype(numpy.empty)>(table[184]);
  numpy.set_handler = reinterpret_cast<decltype(numpy.set_handler)>(table[304]);
  numpy.default_capsule = *static_cast<PyObject**>(table[306]);
  numpy.default_handler = contents_of<Handler>(numpy.default_capsule, handler_capsule);
  numpy.aligned_capsule = nb::capsule(&aligned_handler, handler_capsule).release();
}

nb::object new_aligned_array(const Dims& shape, nb::handle dtype) {
  std::array<std::intptr_t, Dims::max_rank> extents{};
  std::ranges::copy(shape, extents.begin());
  const auto set_handler = [](nb::handle capsule) {
    nb::object before = nb::steal(numpy.set_handler(capsule.ptr()));
    if (!before.is_valid()) throw nb::python_error();
    return before;
  };
  const nb::object before = set_handler(numpy.aligned_capsule);
  // A program that has chosen its own allocator, as for pinned memory, keeps it.
  if (!before.is(numpy.default_capsule)) set_handler(before);
  nb::object array = nb::steal(numpy.empty(shape.size(), extents.data(), dtype.inc_ref().ptr(), 0));
  if (!array.is_valid()) PyErr_Clear();  // the adapter will say why, in the operator's terms
  set_handler(before);
  return array;
}

}  // namespace tilewright::python
