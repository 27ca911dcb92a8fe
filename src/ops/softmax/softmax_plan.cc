// Cuts softmax_grad_front and softmax_grad into units and tiles for the CPU.
#include "ops/softmax/softmax_plan.h"

#include <bit>

namespace tilewright::softmax {
namespace {

/// Strips are cut only at multiples of this width, so a narrower row is never cut.
constexpr int64_t uncut_columns = 64;

/// The rows in a step, as CANN chooses them: 64 below 256 columns, halving at each power of two,
/// down to one row from 8192 columns on.
int64_t upstream_step(int64_t cols) {
  const auto halvings = std::bit_width(static_cast<std::uint64_t>(cols / 256));
  return std::max<int64_t>(max_step >> halvings, 1);
}

RowPlan plan_rows(const char* op, int64_t rows, int64_t cols, int64_t column_bytes,
                  const Hardware& hardware) {
  const auto row_bytes = [&](int64_t columns) {
    return (columns * column_bytes) + bytes_of<double>;
  };
  hardware.require(op, row_bytes(std::min(cols, chunk_columns)));

  RowPlan plan{.rows = rows, .cols = cols, .piece = std::max<int64_t>(cols, 1), .split = {}};
  const bool few_rows = rows / 4 < hardware.workers && rows % hardware.workers != 0;
  plan.share_rows = few_rows && cols > chunk_columns;
  if (plan.share_rows) {
    plan.piece = chunk_columns;
  } else if (row_bytes(cols) > hardware.fast_memory) {
    plan.piece = round_down((hardware.fast_memory - row_bytes(0)) / column_bytes, chunk_columns);
  } else {
    plan.step = upstream_step(cols);
    while (plan.step * row_bytes(cols) > hardware.fast_memory) plan.step /= 2;
  }
  plan.tile_bytes = plan.step * row_bytes(std::min(plan.piece, cols));
  plan.split = Split(plan.share_rows ? rows * plan.pieces() : rows, hardware.workers);
  return plan;
}

}  // namespace

int64_t group_rows(const Shape& shape) {
  if (shape.inner > uncut_columns) return 1;
  const int64_t most = std::min(max_group_columns / std::max<int64_t>(shape.inner, 1),
                                shape.length / column_chunk_rows);
  return static_cast<int64_t>(
      std::bit_floor(static_cast<std::uint64_t>(std::max<int64_t>(most, 1))));
}

RowPlan make_plan(Result result, const Shape& shape, DType dtype, const Hardware& hardware) {
  const int64_t element_bytes = (result == Result::front ? 2 : 3) * size_of(dtype);
  if (shape.inner == 1) {
    return plan_rows(op_name(result), shape.outer, shape.length, element_bytes, hardware);
  }
  return plan_elementwise({.op = op_name(result),
                           .rows = shape.outer,
                           .cols = shape.inner,
                           .column_bytes = (column_chunk_rows * element_bytes) + bytes_of<double>,
                           .granule = uncut_columns,
                           .max_piece = max_strip},
                          hardware);
}

}  // namespace tilewright::softmax
