// The entry points of MeanPlan's two methods on the CPU, and the operands that they share.
#pragma once

#include "core/rows.h"
#include "cpu/call.h"
#include "ops/scatter/cpu/index_sort.h"
#include "ops/scatter/cpu/mean_kernels.h"
#include "ops/scatter/scatter_work_plan.h"

namespace tilewright::scatter::on_cpu {

/// One sum or mean, whose index has been validated. Rows have no gaps within them, and narrow rows
/// that go into tables have no gaps between them either.
struct MeanJob {
  MeanPlan plan;
  DType dtype;
  Rows src;  ///< The start of each batch.
  int64_t src_stride;
  TensorView index;  ///< Only Method::tables uses it.
  MutableRows out;
  int64_t out_stride;
  bool include_out;
  bool divide;  ///< True for a mean, and false for a sum.

  /// Which of the index's lists a batch uses.
  int64_t list_of(int64_t batch) const { return index.rank() == 1 ? 0 : batch; }

  const void* src_at(int64_t batch, int64_t row, int64_t col) const {
    return src.at<std::byte>(batch) + (((row * src_stride) + col) * size_of(dtype));
  }

  Means means_at(int64_t batch, int64_t segment, int64_t col, int64_t length) const {
    return {dtype, out.at<std::byte>(batch) + (((segment * out_stride) + col) * size_of(dtype)),
            length, include_out, divide};
  }
};

void mean_by_tables(cpu::Call& call, const MeanJob& job);
void mean_by_segments(cpu::Call& call, const MeanJob& job, const SortedIndex& sorted);

}  // namespace tilewright::scatter::on_cpu
