#pragma once

#include "core/arithmetic.h"
#include "tilewright/dtype.h"

namespace tilewright::scatter::on_cpu {

/// Buffers of doubles have this many to spare at their end, so that kernels can use whole packs.
inline constexpr int64_t spare_doubles = 32;

/// Some columns of src, with its rows in the order of a sorted index.
struct SortedRows {
  DType dtype;
  const void* first;  ///< In row 0.
  int64_t stride;     ///< Elements from a row to the next.
  int64_t width;
  const int64_t* rows;  ///< As in SortedIndex.
  int64_t length;
};

/// Some columns of consecutive rows of src, and their indices.
struct IndexedRows {
  DType dtype;
  const void* first;
  int64_t stride;
  int64_t rows;
  DType index_dtype;
  const void* index;
  int64_t indices_left;  ///< From `index` on, for looking ahead.
};

/// Running sums, [segments, width].
struct Table {
  /// Set in a count by `repair_table`, after which that row of `earlier` is in use however few rows
  /// the segment has.
  static constexpr int64_t repaired = int64_t{1} << 62;

  int64_t width;
  int64_t* counts;
  float* recent;    ///< Since the count was last a multiple of MeanPlan::spill_rows.
  double* earlier;  ///< The rest. A row is uninitialised, and costs nothing, until it is needed.

  Table from(int64_t segment) const {
    return {width, counts + segment, recent + (segment * width), earlier + (segment * width)};
  }
};

/// Consecutive elements of the result.
struct Means {
  DType dtype;
  void* out;
  int64_t length;
  bool include_out;
  bool divide;
};

struct MeanKernels {
  /// Overwrites `sums`.
  void (*sum_rows)(const SortedRows& src, Range positions, double* sums);

  void (*store_segment)(const Means& means, const double* sums, int64_t count);

  /// Redoes in float64 the sums that are not finite, of a table that holds exactly these rows.
  void (*repair_table)(const IndexedRows& src, Table table, int64_t segments);

  // These two take at most MeanPlan::max_tile_elements.

  void (*add_to_table)(const IndexedRows& src, Table table);

  /// Merges `parts` tables, each of which starts `stride` segments after the one before.
  void (*store_table)(const Means& means, Table first, int64_t parts, int64_t stride);
};

}  // namespace tilewright::scatter::on_cpu
