// The CPU's plan for the conversions.
#pragma once

#include "core/row_plan.h"
#include "ops/mx/convert/convert.h"

namespace tilewright::mx {

/// For mx_quantize and mx_dequantize, over [rows, K]. No block is cut.
RowPlan make_conversion_plan(const char* op, int64_t rows, int64_t k, DType dtype,
                             const Hardware& hardware);

}  // namespace tilewright::mx
