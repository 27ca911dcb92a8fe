// Carries out a MeanPlan over a sorted index, for any reduction.
#pragma once

#include <array>

#include "ops/scatter/cpu/index_sort.h"
#include "ops/scatter/cpu/mean_kernels.h"
#include "ops/scatter/scatter_work_plan.h"

namespace tilewright::scatter::on_cpu {

/// A segment that lies within one part is finished there. A segment that spans parts leaves a
/// partial total in each, and a second pass merges those totals in order. A `Reducer` has:
///
///     Total                                      what one column's total is
///     total(unit, sorted, segment, positions, totals)   overwrites them
///     merge(total, other)
///     store(unit, segment, count, totals)
///
/// If it also has `reduce_whole(unit, segments)`, that takes all the segments that lie within one
/// part at once, which spares short segments two calls each.
template <class Reducer>
class SegmentWalk {
 public:
  SegmentWalk(cpu::Call& call, const MeanPlan& plan, const SortedIndex& sorted,
              const Reducer& reducer)
      : plan_(plan),
        sorted_(sorted),
        reducer_(reducer),
        partials_(call.scratch().take<Total>(
            2 * plan.shape.width, plan.parts > 1 ? plan.shape.batches * plan.parts : 0)) {}

  void run() const {
    for_each_unit(&SegmentWalk::walk_part);
    if (plan_.parts > 1) for_each_unit(&SegmentWalk::join_parts);
  }

 private:
  using Total = typename Reducer::Total;
  using Unit = MeanPlan::Unit;

  /// The steps of a segment: one for each of its rows, and a last one that stores its result.
  static Range steps_of(const SortedIndex& sorted, int64_t segment) {
    return {sorted.offsets[segment] + segment, sorted.offsets[segment + 1] + segment + 1};
  }

  /// The first segment whose steps end after `step`.
  static int64_t segment_at(const SortedIndex& sorted, int64_t step) {
    int64_t low = 0;
    for (int64_t high = sorted.segments; low < high;) {
      const int64_t middle = low + ((high - low) / 2);
      if (steps_of(sorted, middle).end <= step) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  void for_each_unit(void (SegmentWalk::*pass)(const Unit&, Total*) const) const {
    cpu::for_each_unit(plan_.split, [&](int64_t, int64_t unit) {
      alignas(Scratch::alignment) std::array<Total, MeanPlan::max_tile_elements + spare_doubles>
          totals;
      (this->*pass)(plan_.unit(unit), totals.data());
    });
  }

  void walk_part(const Unit& unit, Total* totals) const {
    const SortedIndex sorted = sorted_.of_batch(unit.batch);
    for (int64_t segment = segment_at(sorted, unit.steps.begin); segment < sorted.segments;
         ++segment) {
      const Range steps = steps_of(sorted, segment);
      if (steps.begin >= unit.steps.end) return;
      if constexpr (requires { reducer_.reduce_whole(unit, Range{}); }) {
        if (steps.begin >= unit.steps.begin && steps.end <= unit.steps.end) {
          const Range whole{segment, segment_at(sorted, unit.steps.end)};
          reducer_.reduce_whole(unit, whole);
          segment = whole.end - 1;
          continue;
        }
      }
      const Range positions{std::max(steps.begin, unit.steps.begin) - segment,
                            std::min(steps.end - 1, unit.steps.end) - segment};
      reducer_.total(unit, sorted, segment, positions, totals);
      const bool ends_here = steps.end <= unit.steps.end;
      if (ends_here && steps.begin >= unit.steps.begin) {
        reducer_.store(unit, segment, steps.size() - 1, totals);
      } else {
        std::copy_n(totals, unit.cols.size(), partial(unit, unit.part, ends_here));
      }
    }
  }

  /// Finishes the segment, if any, that ends in this part but began before it.
  void join_parts(const Unit& unit, Total* totals) const {
    const SortedIndex sorted = sorted_.of_batch(unit.batch);
    const int64_t segment = segment_at(sorted, unit.steps.begin);
    if (segment == sorted.segments) return;
    const Range steps = steps_of(sorted, segment);
    if (steps.begin >= unit.steps.begin || steps.end > unit.steps.end) return;
    const int64_t first = steps.begin / plan_.part_length;
    std::fill_n(std::copy_n(partial(unit, first, false), unit.cols.size(), totals), spare_doubles,
                Total{});
    for (int64_t part = first + 1; part <= unit.part; ++part) {
      const Total* others = partial(unit, part, part == unit.part);
      for (int64_t col = 0; col < unit.cols.size(); ++col) reducer_.merge(totals[col], others[col]);
    }
    reducer_.store(unit, segment, steps.size() - 1, totals);
  }

  /// Each part has room for two partial totals: one for a segment that ends in the part, and one
  /// for a segment that continues past it.
  Total* partial(const Unit& unit, int64_t part, bool ends_here) const {
    const int64_t slot = (2 * ((unit.batch * plan_.parts) + part)) + (ends_here ? 0 : 1);
    return partials_ + (slot * plan_.shape.width) + unit.cols.begin;
  }

  const MeanPlan& plan_;
  SortedIndex sorted_;
  const Reducer& reducer_;
  Total* partials_;
};

}  // namespace tilewright::scatter::on_cpu
