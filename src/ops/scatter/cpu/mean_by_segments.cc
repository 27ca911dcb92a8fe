#include <array>
#include <functional>

#include "ops/scatter/cpu/mean.h"

namespace tilewright::scatter {
namespace {

using Sums = std::array<double, MeanPlan::max_tile_elements + spare_doubles>;

/// A segment's steps: one for each of its rows, then the last one, which stores its mean.
Range steps_of(const SortedIndex& sorted, int64_t segment) {
  return {sorted.offsets[segment] + segment, sorted.offsets[segment + 1] + segment + 1};
}

int64_t segment_at(const SortedIndex& sorted, int64_t step) {
  int64_t low = 0;
  int64_t high = sorted.segments - 1;
  while (low < high) {
    const int64_t middle = low + ((high - low) / 2);
    if (steps_of(sorted, middle).end <= step) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

/// A segment that lies within one part is finished there. One that does not leaves a partial sum in
/// each part that it touches, and a second pass adds those in order.
class SegmentMeans {
 public:
  SegmentMeans(cpu::Call& call, const MeanJob& job, const SortedIndex& sorted)
      : kernels_(call.kernels<MeanKernels>()),
        job_(job),
        plan_(job.plan),
        sorted_(sorted),
        partial_sums_(call.scratch().take<double>(
            2 * plan_.shape.width, plan_.parts > 1 ? plan_.shape.batches * plan_.parts : 0)) {}

  void sum_part(const MeanPlan::Unit& unit, Sums& sums) const {
    const SortedIndex sorted = sorted_.of_list(job_.list_of(unit.batch));
    const SortedRows src{job_.dtype,      job_.src_at(unit.batch, 0, unit.cols.begin),
                         job_.src_stride, unit.cols.size(),
                         sorted.rows,     sorted.length};
    for (int64_t segment = segment_at(sorted, unit.steps.begin); segment < sorted.segments;
         ++segment) {
      const Range steps = steps_of(sorted, segment);
      if (steps.begin >= unit.steps.end) return;
      const Range positions{std::max(steps.begin, unit.steps.begin) - segment,
                            std::min(steps.end - 1, unit.steps.end) - segment};
      kernels_.sum_rows(src, positions, sums.data());
      const bool ends_here = steps.end <= unit.steps.end;
      if (ends_here && steps.begin >= unit.steps.begin) {
        store(unit, segment, steps, sums);
      } else {
        std::copy_n(sums.begin(), unit.cols.size(), partial_sum(unit, unit.part, ends_here));
      }
    }
  }

  /// Finishes the segment, if any, that ends in this part but began before it.
  void join_parts(const MeanPlan::Unit& unit, Sums& sums) const {
    const SortedIndex sorted = sorted_.of_list(job_.list_of(unit.batch));
    const int64_t segment = segment_at(sorted, unit.steps.begin);
    const Range steps = steps_of(sorted, segment);
    if (steps.begin == unit.steps.begin || steps.end > unit.steps.end) return;
    std::fill_n(sums.begin(), unit.cols.size() + spare_doubles, 0.0);
    for (int64_t part = steps.begin / plan_.part_length; part <= unit.part; ++part) {
      const double* partial = partial_sum(unit, part, part == unit.part);
      std::transform(partial, partial + unit.cols.size(), sums.begin(), sums.begin(), std::plus{});
    }
    store(unit, segment, steps, sums);
  }

 private:
  /// Each part has room for two: of a segment that ends in it, and of one that goes on.
  double* partial_sum(const MeanPlan::Unit& unit, int64_t part, bool ends_here) const {
    const int64_t slot = (2 * ((unit.batch * plan_.parts) + part)) + (ends_here ? 0 : 1);
    return partial_sums_ + (slot * plan_.shape.width) + unit.cols.begin;
  }

  void store(const MeanPlan::Unit& unit, int64_t segment, Range steps, const Sums& sums) const {
    kernels_.store_segment(job_.means_at(unit.batch, segment, unit.cols.begin, unit.cols.size()),
                           sums.data(), steps.size() - 1);
  }

  const MeanKernels& kernels_;
  const MeanJob& job_;
  const MeanPlan& plan_;
  SortedIndex sorted_;
  double* partial_sums_;
};

}  // namespace

void mean_by_segments(cpu::Call& call, const MeanJob& job, const SortedIndex& sorted) {
  const SegmentMeans means(call, job, sorted);
  const MeanPlan& plan = job.plan;
  const auto for_each_unit = [&](auto pass) {
    cpu::parallel_for(plan.split.workers, [&](int64_t worker) {
      alignas(Scratch::alignment) Sums sums;
      const Range share = plan.split.share(worker);
      for (int64_t unit = share.begin; unit < share.end; ++unit)
        (means.*pass)(plan.unit(unit), sums);
    });
  };
  for_each_unit(&SegmentMeans::sum_part);
  if (plan.parts > 1) for_each_unit(&SegmentMeans::join_parts);
}

}  // namespace tilewright::scatter
