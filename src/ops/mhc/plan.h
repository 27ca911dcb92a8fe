#pragma once

#include "core/row_plan.h"
#include "ops/mhc/mhc.h"

namespace tilewright::mhc {

/// Fast memory for one column of a token: n streams in, n out, and the sublayer's output.
inline int64_t column_bytes(const Shape& shape, DType dtype) {
  return ((2 * shape.streams) + 1) * size_of(dtype);
}

/// A plan over [tokens, D]. A tile holds all n streams, which is what makes `out = x` safe.
RowPlan make_plan(const Shape& shape, DType dtype, const Hardware& hardware);

}  // namespace tilewright::mhc
