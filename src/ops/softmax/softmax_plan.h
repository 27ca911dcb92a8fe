#pragma once

#include "core/row_plan.h"
#include "ops/softmax/softmax_grad.h"

namespace tilewright::softmax {

/// A row is summed in float32 chunks of this many columns, which are then added in float64, in
/// order. Workers take whole chunks, so their number cannot change a sum.
inline constexpr int64_t chunk_columns = 2048;

inline constexpr int64_t max_step = 64;

/// Where sums run down columns: rows added in float32 at a time, and the most columns in a tile.
inline constexpr int64_t column_chunk_rows = 8;
inline constexpr int64_t max_strip = 1024;

inline constexpr int64_t max_group_columns = 512;

/// Rows of few columns would leave vectors empty, so this many are summed side by side.
int64_t group_rows(const Shape& shape);

/// A plan over [outer, length] if `shape.inner` is 1, and over [outer, inner] otherwise.
RowPlan make_plan(Result result, const Shape& shape, DType dtype, const Hardware& hardware);

}  // namespace tilewright::softmax
