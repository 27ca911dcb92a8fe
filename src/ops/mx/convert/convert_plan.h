// The CPU's plan for the conversions.
#pragma once

#include <numeric>

#include "core/row_plan.h"
#include "ops/mx/convert/convert.h"

namespace tilewright::mx {

/// Rows are cut at multiples of this, which is whole blocks in every format.
inline constexpr int64_t conversion_granule = [] {
  int64_t granule = 1;
  for (const MXFormat format : all_formats) granule = std::lcm(granule, describe(format).block);
  return granule;
}();

/// For mx_quantize and mx_dequantize, over [rows, K]. No block is cut.
RowPlan make_conversion_plan(const char* op, int64_t rows, int64_t k, DType dtype,
                             const Hardware& hardware);

}  // namespace tilewright::mx
