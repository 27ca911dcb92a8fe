// Runs the units of a `Split` on threads. Cores differ in speed, and some are shared with other
// programs, so a worker that has finished its share takes over units that the others have not
// begun. A step that needs fixed shares, such as sorting an index, uses `parallel_for` instead.
#pragma once

#include "core/row_plan.h"
#include "cpu/parallel.h"

namespace tilewright::cpu {

/// The type-erased implementation of `for_each_run`.
void share_out(const Split& split, int64_t granule, const void* closure,
               void (*body)(const void*, int64_t, Range));

/// Calls `body(worker, units)` for runs of consecutive units that together cover the split. A run's
/// length is a multiple of `granule`, unless the run ends a share. The rules of `parallel_for`
/// apply to `body`.
template <class Body>
void for_each_run(const Split& split, int64_t granule, const Body& body) {
  share_out(split, granule, &body, [](const void* closure, int64_t worker, Range units) {
    (*static_cast<const Body*>(closure))(worker, units);
  });
}

/// Calls `body(worker, unit)` for each unit of the split.
template <class Body>
void for_each_unit(const Split& split, const Body& body) {
  for_each_run(split, 1, [&](int64_t worker, Range units) {
    for (int64_t unit = units.begin; unit < units.end; ++unit) body(worker, unit);
  });
}

/// Calls `body(worker, tile)` for each tile of the plan. One worker gets all the pieces of a row,
/// in order, unless `plan.share_rows` is set.
template <class Body>
void for_each_tile(const RowPlan& plan, const Body& body) {
  for_each_run(plan.split, 1, [&](int64_t worker, Range units) {
    plan.for_each_tile(units, [&](Tile tile) { body(worker, tile); });
  });
}

}  // namespace tilewright::cpu
