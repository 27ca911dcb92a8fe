// Views of NumPy arrays and PyTorch tensors. Only the ordinary cases are here, for speed; the rest
// go to tilewright._adapter, which turns them into ordinary ones or says what is wrong.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "tilewright/tensor.h"

namespace tilewright::python {

namespace nb = nanobind;

/// The dtype with this name. The name must come from the package itself, and not from a user.
DType dtype_from(std::string_view name);

/// Imports the adapter. Call it once, before anything else here.
void load_adapter();

/// A function of tilewright._adapter.
nb::object adapter(const char* name);

/// Makes a tensor of the same kind as `like`, as `_adapter.empty` does.
nb::object empty_like(const char* op, nb::handle like, const Dims& shape, DType dtype);

/// For tests: `empty` stands in for `_adapter.empty`, and serves the CPU's scratch memory too, in
/// the name of an operator called "scratch". None ends that.
void allocate_with(nb::handle empty);
bool allocation_is_replaced();

// Both `view_` functions fill in an empty view, and return false if they cannot.

bool is_numpy_array(nb::handle object);
bool view_numpy_array(nb::handle array, bool writable, TensorView& view);

/// Learns PyTorch's types, if this is the first of its tensors to arrive.
void load_torch_for(nb::handle object);

/// Gives this thread the number of OpenMP threads that `torch.set_num_threads` chose. OpenMP keeps
/// a number for each thread, and PyTorch sets that of a new thread only when it first needs it.
void follow_torch_threads();

/// Whether this is exactly a Tensor or a Parameter, and no subclass. It is always false until
/// `load_torch_for` has seen a tensor.
bool is_torch_tensor(nb::handle object);
bool view_torch_tensor(nb::handle tensor, TensorView& view);

/// The dtype that `object` stands for, if it is one of PyTorch's that this library knows.
std::optional<DType> as_torch_dtype(nb::handle object);

/// The `cudaStream_t` on which PyTorch would now launch for that GPU.
void* current_torch_stream(int device);

/// Each starts fetching what a view of `object` will read, and the second reads what the first
/// fetched. In a long list, those misses are most of the cost.
void prefetch_object(nb::handle object);
void prefetch_metadata(nb::handle object);

/// Whether PyTorch is tracing, or carrying tangents, in ways that cannot see our kernels.
bool torch_is_recording();
bool needs_gradient(nb::handle tensor);
bool is_lazily_negated(nb::handle tensor);

/// Tells autograd that the tensor was written.
void bump_version(nb::handle tensor);

}  // namespace tilewright::python
