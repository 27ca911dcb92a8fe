// The CPU's plans for the scatter family. The data is viewed as [batches, length, width]: each
// batch has `length` *rows* of `width` columns, and the index assigns each row to a *segment*.
#pragma once

#include "core/row_plan.h"
#include "ops/scatter/scatter.h"

namespace tilewright::scatter {

RowPlan make_div_plan(int64_t rows, int64_t cols, DType dtype, const Hardware& hardware);

/// The plan of a sum or a mean. A batch's work is cut into *parts*, and a *unit* is one *slice* of
/// the columns of one part. The bounds of the parts do not depend on the hardware, so neither does
/// the result. Both methods add a few rows at a time in float32, and add those sums in float64. A
/// sum that overflows in float32 is redone in float64.
struct MeanPlan {
  enum class Method : std::uint8_t {
    /// Each part of src is read in order and added into its own table of sums, and the tables are
    /// then merged in order. The tables live in main memory, in addition to the tile.
    tables,
    /// The index is sorted, unless it already is, and each segment gathers its rows. The work is a
    /// list of *steps*: one for each row, and one more to finish each segment. Parts with equal
    /// steps are then equal work, however unevenly the rows fall into segments.
    segments,
  };

  /// A row of up to this many elements is *narrow*: as float32, it is shorter than a cache line.
  static constexpr int64_t max_narrow_width = 15;
  static constexpr int64_t max_tile_elements = 1024;

  /// A table adds in float32, and *spills* a segment's sums into float64 after this many rows.
  /// Tables that added in float64 were twice as slow.
  static constexpr int64_t spill_rows = 16;

  /// The steps in one part, for Method::segments.
  static constexpr int64_t segment_part_steps = 1024;

  struct Unit {
    int64_t batch;
    int64_t part;
    Range steps;  ///< For Method::tables, the steps are rows of src.
    Range cols;
  };

  Method method = Method::tables;
  Shape shape{};
  int64_t steps = 0;  ///< The steps in one batch.
  int64_t part_length = 1;
  int64_t parts = 1;
  int64_t slice = 1;      ///< Columns in a unit.
  int64_t tile_rows = 1;  ///< Rows in fast memory at a time.
  int64_t tile_bytes = 0;
  Split split;

  int64_t slices() const { return ceil_div(shape.width, slice); }

  Unit unit(int64_t number) const {
    const int64_t part = number / slices() % parts;
    return {number / slices() / parts, part, nth_part(part, part_length, steps),
            nth_part(number % slices(), slice, shape.width)};
  }

  PlanSummary summary() const;
};

MeanPlan make_mean_plan(const Shape& shape, DType dtype, bool index_is_sorted,
                        const Hardware& hardware);

/// A plan that always uses Method::segments, which is also how the other reductions run.
MeanPlan make_segment_plan(const Shape& shape, DType dtype, const Hardware& hardware);

}  // namespace tilewright::scatter
