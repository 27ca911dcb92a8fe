#pragma once

#include "core/row_plan.h"
#include "ops/scatter/scatter.h"

namespace tilewright::scatter {

RowPlan make_div_plan(int64_t rows, int64_t cols, DType dtype, const Hardware& hardware);

/// Both methods add a few rows at a time in float32 and those sums in float64, in parts whose
/// bounds do not depend on the hardware. A sum that overflows in float32 is redone in float64.
struct MeanPlan {
  enum class Method : std::uint8_t {
    /// Each part of src is added, as it lies, into a table of its own. Reading in order beats
    /// sorting while the table stays in the cache, or rows are shorter than a cache line.
    tables,
    /// The index is sorted, and each segment gathers its rows. The work is a list of steps, one for
    /// each row and then one to finish its segment, so equal parts are equal work at any skew.
    segments,
  };

  static constexpr int64_t max_narrow_width = 15;
  static constexpr int64_t max_tile_elements = 1024;

  /// A table's float32 sum moves on to a float64 one after this many rows.
  static constexpr int64_t spill_rows = 16;

  /// The length of a part, with segments.
  static constexpr int64_t segment_part_steps = 1024;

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

/// Always by segments. The other reductions use it too.
MeanPlan make_segment_plan(const Shape& shape, DType dtype, const Hardware& hardware);

}  // namespace tilewright::scatter
