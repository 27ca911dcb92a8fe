#pragma once

#include "core/arithmetic.h"
#include "tilewright/dtype.h"

namespace tilewright::scatter {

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

/// Consecutive rows of src without gaps, and their indices.
struct DenseRows {
  DType dtype;
  const void* values;
  DType index_dtype;
  const void* index;
  int64_t rows;
  int64_t width;
};

struct Table {
  double* sums;  ///< [segments, width]
  int64_t* counts;
};

/// Consecutive elements of the result.
struct Means {
  DType dtype;
  void* out;
  int64_t length;
  bool include_out;
};

struct MeanKernels {
  /// Overwrites `sums`.
  void (*sum_rows)(const SortedRows& src, Range positions, double* sums);

  /// Takes at most MeanPlan::max_step_elements.
  void (*add_to_table)(const DenseRows& src, Table table);

  void (*store_segment)(const Means& means, const double* sums, int64_t count);

  /// Merges `parts` tables, the first at `table` and each `stride` segments after the one before.
  /// Takes at most MeanPlan::max_step_elements.
  void (*store_table)(const Means& means, int64_t width, Table table, int64_t parts,
                      int64_t stride);
};

}  // namespace tilewright::scatter
