#include "ops/scatter/cpu/mean.h"

namespace tilewright::scatter {

void mean_by_tables(cpu::Call& call, const MeanJob& job) {
  const MeanKernels& kernels = call.kernels<MeanKernels>();
  const MeanPlan& plan = job.plan;
  const Shape& shape = plan.shape;

  // A batch in one part is finished at once, and its worker's table is free again.
  const bool reuse_tables = plan.parts == 1;
  const int64_t tables = reuse_tables ? plan.split.workers : plan.split.units;
  const int64_t stride = round_up(shape.segments, 8);  // no cache line has two writers
  auto* sums = call.scratch().take<double>(stride * shape.width, tables);
  auto* counts = call.scratch().take<int64_t>(stride, tables);
  const auto table_at = [&](int64_t table, int64_t segment) {
    const int64_t row = (table * stride) + segment;
    return Table{sums + (row * shape.width), counts + row};
  };

  const auto fill = [&](const MeanPlan::Unit& unit, Table table) {
    std::fill_n(table.sums, shape.segments * shape.width, 0.0);
    std::fill_n(table.counts, shape.segments, 0);
    for (int64_t row = unit.steps.begin; row < unit.steps.end; row += plan.tile_rows) {
      const int64_t position = (job.list_of(unit.batch) * shape.length) + row;
      kernels.add_to_table({job.dtype, job.src_at(unit.batch, row, 0), job.index.dtype,
                            advanced(job.index.data, position * size_of(job.index.dtype)),
                            std::min(plan.tile_rows, unit.steps.end - row), shape.width},
                           table);
    }
  };

  const int64_t tiles = ceil_div(shape.segments, plan.tile_rows);
  const auto store = [&](int64_t batch, int64_t tile, int64_t first_table) {
    const Range segments = nth_part(tile, plan.tile_rows, shape.segments);
    kernels.store_table(job.means_at(batch, segments.begin, 0, segments.size() * shape.width),
                        shape.width, table_at(first_table, segments.begin), plan.parts, stride);
  };

  cpu::parallel_for(plan.split.workers, [&](int64_t worker) {
    const Range share = plan.split.share(worker);
    for (int64_t unit = share.begin; unit < share.end; ++unit) {
      fill(plan.unit(unit), table_at(reuse_tables ? worker : unit, 0));
      for (int64_t tile = 0; reuse_tables && tile < tiles; ++tile) store(unit, tile, worker);
    }
  });
  if (reuse_tables) return;

  const Split merging(shape.batches * tiles, plan.split.workers);
  cpu::parallel_for(merging.workers, [&](int64_t worker) {
    const Range share = merging.share(worker);
    for (int64_t unit = share.begin; unit < share.end; ++unit) {
      store(unit / tiles, unit % tiles, unit / tiles * plan.parts);
    }
  });
}

}  // namespace tilewright::scatter
