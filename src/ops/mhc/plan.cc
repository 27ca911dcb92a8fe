#include "ops/mhc/plan.h"

namespace tilewright::mhc {

RowPlan make_plan(const Shape& shape, DType dtype, const Hardware& hardware) {
  return plan_elementwise({.op = op_name,
                           .rows = shape.streams > 0 ? shape.tokens : 0,
                           .cols = shape.width,
                           .column_bytes = column_bytes(shape, dtype)},
                          hardware);
}

}  // namespace tilewright::mhc
