// Cuts a conversion into rows, or pieces of rows, for the CPU's workers.
#include "ops/mx/convert/convert_plan.h"

namespace tilewright::mx {

RowPlan make_conversion_plan(const char* op, int64_t rows, int64_t k, DType dtype,
                             const Hardware& hardware) {
  const int64_t code_and_scale = 2;  // A code and its share of a scale take less than two bytes.
  return plan_elementwise({.op = op,
                           .rows = rows,
                           .cols = k,
                           .column_bytes = size_of(dtype) + code_and_scale,
                           .granule = conversion_granule},
                          hardware);
}

}  // namespace tilewright::mx
