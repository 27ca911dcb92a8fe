// Sums and means by MeanPlan::Method::tables: each part of src is added in order into its own
// table, and the tables are merged. Workers keep their planned shares, and do not take over each
// other's.
#include <cfenv>

#include "ops/scatter/cpu/mean_job.h"

namespace tilewright::scatter::on_cpu {
namespace {

class TableMeans {
 public:
  TableMeans(cpu::Call& call, const MeanJob& job, int64_t tables)
      : kernels_(call.kernels<MeanKernels>()),
        job_(job),
        plan_(job.plan),
        rows_(round_up(plan_.shape.segments, 16)),
        all_{plan_.slice, call.scratch().take<int64_t>(rows_, tables),
             call.scratch().take<float>(rows_ * plan_.slice, tables),
             call.scratch().take<double>(rows_ * plan_.slice, tables)} {}

  /// The table of `unit`. The tables of one `group` are adjacent, because they are merged together.
  Table table(const MeanPlan::Unit& unit, int64_t group) const {
    Table first = all_.from(group * plan_.parts * rows_);
    first.width = unit.cols.size();
    return first.from(unit.part * rows_);
  }

  void fill(const MeanPlan::Unit& unit, Table table) const {
    const Shape& shape = plan_.shape;
    std::fill_n(table.counts, shape.segments, 0);
    std::fill_n(table.recent, shape.segments * table.width, 0.0F);
    // We detect overflow by the processor's flag, which is free, whereas searching for infinities
    // would read the whole table again.
    if (has_overflowed()) std::feclearexcept(FE_OVERFLOW);
    for (int64_t row = unit.steps.begin; row < unit.steps.end; row += plan_.tile_rows) {
      kernels_.add_to_table(rows_from(unit, row, plan_.tile_rows), table);
    }
    if (has_overflowed()) {
      kernels_.repair_table(rows_from(unit, unit.steps.begin, unit.steps.size()), table,
                            shape.segments);
    }
  }

  void store(const MeanPlan::Unit& unit, Table first, Range segments) const {
    const int64_t step = job_.out_stride == first.width ? plan_.tile_rows : 1;
    for (int64_t segment = segments.begin; segment < segments.end; segment += step) {
      const int64_t length = std::min(step, segments.end - segment) * first.width;
      kernels_.store_table(job_.means_at(unit.batch, segment, unit.cols.begin, length),
                           first.from(segment), plan_.parts, rows_);
    }
  }

 private:
  static bool has_overflowed() { return std::fetestexcept(FE_OVERFLOW) != 0; }

  /// Up to `count` of the unit's rows, starting at `row`.
  IndexedRows rows_from(const MeanPlan::Unit& unit, int64_t row, int64_t count) const {
    const int64_t position = (job_.list_of(unit.batch) * plan_.shape.length) + row;
    const int64_t left = unit.steps.end - row;
    return {job_.dtype,
            job_.src_at(unit.batch, row, unit.cols.begin),
            job_.src_stride,
            std::min(count, left),
            job_.index.dtype,
            advanced(job_.index.data, position * size_of(job_.index.dtype)),
            left};
  }

  const MeanKernels& kernels_;
  const MeanJob& job_;
  const MeanPlan& plan_;
  int64_t rows_;  ///< The rows of a table, padded so that no cache line has two writers.
  Table all_;
};

}  // namespace

void mean_by_tables(cpu::Call& call, const MeanJob& job) {
  const MeanPlan& plan = job.plan;
  const int64_t segments = plan.shape.segments;

  // With a single part there is nothing to merge, so a worker stores each unit at once and reuses
  // its table.
  const bool one_part = plan.parts == 1;
  const TableMeans means(call, job, one_part ? plan.split.workers : plan.split.units);
  const auto table_of = [&](const MeanPlan::Unit& unit, int64_t worker) {
    const int64_t group = (unit.batch * plan.slices()) + (unit.cols.begin / plan.slice);
    return means.table(unit, one_part ? worker : group);
  };
  cpu::parallel_for(plan.split.workers, [&](int64_t worker) {
    const Range share = plan.split.share(worker);
    for (int64_t number = share.begin; number < share.end; ++number) {
      const MeanPlan::Unit unit = plan.unit(number);
      means.fill(unit, table_of(unit, worker));
      if (one_part) means.store(unit, table_of(unit, worker), {0, segments});
    }
  });
  if (one_part) return;

  // A second pass over the same units merges the tables. The unit of part p merges the p-th share
  // of the segments, from the tables of all the parts.
  const int64_t segments_per_part = ceil_div(segments, plan.parts);
  cpu::parallel_for(plan.split.workers, [&](int64_t worker) {
    const Range share = plan.split.share(worker);
    for (int64_t number = share.begin; number < share.end; ++number) {
      MeanPlan::Unit unit = plan.unit(number);
      const Range merged = nth_part(unit.part, segments_per_part, segments);
      unit.part = 0;
      means.store(unit, table_of(unit, worker), merged);
    }
  });
}

}  // namespace tilewright::scatter::on_cpu
