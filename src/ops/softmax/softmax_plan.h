// The CPU's plan for softmax_grad_front and softmax_grad.
//
// Along the last axis, the unit of work is a row or, with few long rows, a *chunk* of one. Along
// any other axis, sums run down columns, and the unit is a *strip* of neighbouring columns.
#pragma once

#include "core/row_plan.h"
#include "ops/softmax/softmax_grad.h"

namespace tilewright::softmax {

/// A row is summed in float32 chunks of this many columns, which are then added in float64, in
/// order. Workers take whole chunks, so their number cannot change a sum.
inline constexpr int64_t chunk_columns = 2048;

/// The most rows in a tile.
inline constexpr int64_t max_step = 64;

/// Where sums run down columns, `column_chunk_rows` products are added in float32 and those sums in
/// float64. A strip has at most `max_strip` columns.
inline constexpr int64_t column_chunk_rows = 8;
inline constexpr int64_t max_strip = 1024;

/// The most columns that the rows of a group (see `group_rows`) have together.
inline constexpr int64_t max_group_columns = 512;

/// How many rows are summed side by side, because a single row of few columns would leave most of a
/// vector empty.
int64_t group_rows(const Shape& shape);

/// A plan over [outer, length] if `shape.inner` is 1, and over [outer, inner] otherwise.
RowPlan make_plan(Result result, const Shape& shape, DType dtype, const Hardware& hardware);

}  // namespace tilewright::softmax
