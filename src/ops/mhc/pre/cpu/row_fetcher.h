// Prefetching at an even pace, for kernels that work on many short rows at once.
#pragma once

#include "cpu/simd/simd.h"

namespace TILEWRIGHT_SIMD_NAMESPACE {

/// Prefetches the next rows a few cache lines at a time, between the steps of the work on the
/// present rows. Prefetching all of them at once would stall.
class RowFetcher {
 public:
  static constexpr int64_t max_rows = 96;

  explicit RowFetcher(int64_t row_bytes) : row_bytes_(row_bytes) {}

  void add(const void* row) {
    if (row != nullptr) rows_[count_++] = row;
  }

  /// Call it once the rows are added, with the number of calls to `step` that will follow.
  void pace(int64_t steps) { quota_ = ceil_div(count_ * ceil_div(row_bytes_, cache_line), steps); }

  TILEWRIGHT_INLINE void step() {
    for (int64_t i = 0; i < quota_ && row_ < count_; ++i) {
      prefetch(rows_[row_], offset_);
      offset_ += cache_line;
      if (offset_ < row_bytes_) continue;
      offset_ = 0;
      ++row_;
    }
  }

 private:
  const void* rows_[max_rows] = {};
  int64_t row_bytes_;
  int64_t count_ = 0;
  int64_t quota_ = 0;
  int64_t row_ = 0;
  int64_t offset_ = 0;
};

}  // namespace TILEWRIGHT_SIMD_NAMESPACE
