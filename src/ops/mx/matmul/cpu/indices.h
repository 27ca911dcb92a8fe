// Reads the integers that send rows to matrices.
#pragma once

#include <vector>

#include "core/checks.h"

namespace tilewright::mx::on_cpu {

/// The elements of an int32 or int64 tensor, in row-major order.
void read_indices(const TensorView& view, int64_t* out);

/// Throws an IndexError if they fall, or leave [0, rows].
std::vector<int64_t> read_offsets(const char* op, const TensorView& offsets, int64_t rows);

}  // namespace tilewright::mx::on_cpu
