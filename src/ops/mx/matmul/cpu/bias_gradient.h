// The gradient of a product's bias.
#pragma once

#include <span>

#include "ops/mx/matmul/cpu/float_rows.h"

namespace tilewright::mx::on_cpu {

/// Row e of `out` becomes the sum of rows offsets[e] to offsets[e + 1] - 1 of `grad`.
void sum_groups(const cpu::Call& call, const RowReader& grad, std::span<const int64_t> offsets,
                int64_t n, const RowWriter& out);

}  // namespace tilewright::mx::on_cpu
