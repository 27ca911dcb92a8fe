// Reads the integers that send rows to matrices.
#pragma once

#include <vector>

#include "core/checks.h"

namespace tilewright::mx::on_cpu {

/// Copies the elements of an int32 or int64 tensor to `out`, in row-major order.
void read_indices(const TensorView& view, int64_t* out);

/// Throws an IndexError if the offsets decrease, or if one lies outside [0, rows].
std::vector<int64_t> read_offsets(const char* op, const TensorView& offsets, int64_t rows);

}  // namespace tilewright::mx::on_cpu
