// The interface of the CPU kernels for sums and means. MeanPlan describes their two methods.
#pragma once

#include "core/arithmetic.h"
#include "tilewright/dtype.h"

namespace tilewright::scatter::on_cpu {

/// Buffers of doubles have this many spare elements at their end, so that kernels can always use
/// whole packs.
inline constexpr int64_t spare_doubles = 32;

/// Some columns of src, with its rows in the order of a sorted index.
struct SortedRows {
  DType dtype;
  const void* first;  ///< The first of these columns in row 0.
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
  int64_t indices_left;  ///< The entries from `index` on, which bounds prefetching.
};

/// Running sums, [segments, width].
struct Table {
  /// A flag that `repair_table` sets in a segment's count. It means that the segment's row of
  /// `earlier` is in use, even if the segment has too few rows to have spilled.
  static constexpr int64_t repaired = int64_t{1} << 62;

  int64_t width;
  int64_t* counts;
  float* recent;  ///< The sums since the count was last a multiple of MeanPlan::spill_rows.
  /// The spilled sums. A row is uninitialised, and so costs nothing, until it first spills.
  double* earlier;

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
  /// Overwrites `sums` with the sum of the rows at `positions` of the sorted index.
  void (*sum_rows)(const SortedRows& src, Range positions, double* sums);

  void (*store_segment)(const Means& means, const double* sums, int64_t count);

  /// Recomputes in float64 each sum that is not finite. `src` must be exactly the rows that were
  /// added to the table.
  void (*repair_table)(const IndexedRows& src, Table table, int64_t segments);

  // The next two kernels take at most MeanPlan::max_tile_elements elements in one call.

  void (*add_to_table)(const IndexedRows& src, Table table);

  /// Merges `parts` tables and stores the result. Each table starts `stride` segments after the one
  /// before.
  void (*store_table)(const Means& means, Table first, int64_t parts, int64_t stride);
};

}  // namespace tilewright::scatter::on_cpu
