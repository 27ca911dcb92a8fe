#pragma once

#include "core/row_plan.h"
#include "ops/scatter/scatter.h"

namespace tilewright::scatter {

RowPlan make_div_plan(int64_t rows, int64_t cols, DType dtype, const Hardware& hardware);

/// Both methods sum in float64, in parts whose bounds do not depend on the hardware.
struct MeanPlan {
  enum class Method : std::uint8_t {
    /// Narrow rows: each part of src is added, as it lies, into a table of its own.
    tables,
    /// Wide rows: the index is sorted, and each segment gathers its rows. The work is a list of
    /// steps, one for each row and then one to finish its segment, so that equal parts are equal
    /// work however the index is skewed.
    segments,
  };

  static constexpr int64_t max_table_width = 15;
  static constexpr int64_t max_step_elements = 1024;  ///< Converted at a time, with tables.
  static constexpr int64_t max_slice = 1024;

  struct Unit {
    int64_t batch;
    int64_t part;
    Range steps;  ///< Rows of src, with tables.
    Range cols;
  };

  Method method = Method::tables;
  Shape shape{};
  int64_t steps = 0;  ///< In a batch.
  int64_t part_length = 1;
  int64_t parts = 1;
  int64_t slice = 1;      ///< Columns in a unit.
  int64_t tile_rows = 1;  ///< Rows in fast memory at a time.
  int64_t tile_bytes = 0;
  Split split;

  Unit unit(int64_t number) const {
    const int64_t slices = ceil_div(shape.width, slice);
    const int64_t part = number / slices % parts;
    return {number / slices / parts, part, nth_part(part, part_length, steps),
            nth_part(number % slices, slice, shape.width)};
  }

  PlanSummary summary() const;
};

MeanPlan make_mean_plan(const Shape& shape, DType dtype, const Hardware& hardware);

}  // namespace tilewright::scatter
