// Sums and means by MeanPlan::Method::segments: each segment gathers its rows from a sorted index.
#include "ops/scatter/cpu/mean_job.h"
#include "ops/scatter/cpu/segment_walk.h"

namespace tilewright::scatter::on_cpu {
namespace {

/// The `Reducer` with which SegmentWalk computes sums and means.
struct Summer {
  using Total = double;

  const MeanKernels& kernels;
  const MeanJob& job;

  void total(const MeanPlan::Unit& unit, const SortedIndex& sorted, int64_t /*segment*/,
             Range positions, double* sums) const {
    kernels.sum_rows({job.dtype, job.src_at(unit.batch, 0, unit.cols.begin), job.src_stride,
                      unit.cols.size(), sorted.rows, sorted.length},
                     positions, sums);
  }

  static void merge(double& sum, double other) { sum += other; }

  void store(const MeanPlan::Unit& unit, int64_t segment, int64_t count, const double* sums) const {
    kernels.store_segment(job.means_at(unit.batch, segment, unit.cols.begin, unit.cols.size()),
                          sums, count);
  }
};

}  // namespace

void mean_by_segments(cpu::Call& call, const MeanJob& job, const SortedIndex& sorted) {
  const Summer summer{call.kernels<MeanKernels>(), job};
  SegmentWalk(call, job.plan, sorted, summer).run();
}

}  // namespace tilewright::scatter::on_cpu
