// The plan of every operator that passes once through a matrix, such as scatter_mean_div and the MX
// conversions. A *piece* is a range of the columns of one row.
#pragma once

#include "core/plan.h"

namespace tilewright {

struct Tile {
  Range rows;
  Range cols;
};

/// A tile is `step` whole rows or, where rows are cut, one piece of one row.
struct RowPlan {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t step = 1;
  int64_t piece = 1;        ///< Columns in a tile.
  bool share_rows = false;  ///< Units are pieces, so one row may go to several workers.
  int64_t tile_bytes = 0;
  Split split;

  int64_t pieces() const { return ceil_div(cols, piece); }

  template <class Visit>
  void for_each_tile(Range units, Visit visit) const {
    const int64_t per_row = pieces();
    if (per_row <= 1) {
      for (int64_t row = units.begin; row < units.end; row += step) {
        visit(Tile{{row, std::min(row + step, units.end)}, {0, cols}});
      }
      return;
    }
    const int64_t per_unit = share_rows ? 1 : per_row;
    for (int64_t tile = units.begin * per_unit; tile < units.end * per_unit; ++tile) {
      const int64_t row = tile / per_row;
      visit(Tile{{row, row + 1}, nth_part(tile % per_row, piece, cols)});
    }
  }

  /// `row` is the operator's word for a row, such as "token".
  PlanSummary summary(std::string_view op, std::string_view row = "row") const;
};

/// A job whose columns are independent, so that rows may be cut anywhere.
struct ElementwiseJob {
  std::string_view op;
  int64_t rows;
  int64_t cols;
  int64_t column_bytes;   ///< Fast memory for one column of one row, over all operands.
  int64_t granule = 1;    ///< Rows are cut at multiples of this.
  int64_t max_piece = 0;  ///< The widest piece that the kernel takes; 0 for any.
};

/// Deals out whole rows while they are plentiful and fit, and pieces of rows otherwise.
RowPlan plan_elementwise(const ElementwiseJob& job, const Hardware& hardware);

}  // namespace tilewright
