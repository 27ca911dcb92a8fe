// The CPU's plan for the conversions.
#pragma once

#include "core/row_plan.h"
#include "ops/mx/convert/convert.h"

namespace tilewright::mx {

/// Plans mx_quantize or mx_dequantize over [rows, K]. A unit is a row or a piece of one, and pieces
/// end only between blocks.
RowPlan make_conversion_plan(const char* op, int64_t rows, int64_t k, DType dtype,
                             const Hardware& hardware);

}  // namespace tilewright::mx
