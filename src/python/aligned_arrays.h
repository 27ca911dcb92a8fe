// New NumPy arrays that start at a cache line, where NumPy's own start at a multiple of 16 bytes.
// A vector then never straddles two lines, and streaming stores fill whole ones.
#pragma once

#include <nanobind/nanobind.h>

#include "tilewright/tensor.h"

namespace tilewright::python {

/// Finds NumPy's C functions. Call it once, before `new_aligned_array`.
void load_numpy_functions();

/// `numpy.empty(shape, dtype)`: an ordinary array, which owns its memory. If it fails, the result
/// is null.
nanobind::object new_aligned_array(const Dims& shape, nanobind::handle dtype);

}  // namespace tilewright::python
