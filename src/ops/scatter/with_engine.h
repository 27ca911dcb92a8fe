// How a scatter operator reaches its back end.
#pragma once

#include "ops/dispatch.h"
#include "ops/scatter/cpu/used_segments.h"
#include "ops/scatter/scatter_engine.h"

namespace tilewright::scatter {

/// Calls `passes(engine)` with the engine of the device that the index is on. A pass may read the
/// tables of earlier ones but not their outputs, which are complete only when this returns.
template <class Passes>
void with_engine(const Grouping& grouping, const Context& context, const Passes& passes) {
  dispatch(grouping.op, grouping.index.device, context,
           [&](auto& call) { passes(*make_engine(call, grouping)); });
}

/// Whether a call should work on the used segments alone, which only the CPU can do. An indptr is
/// as long as its segments, so it is never sparse.
inline bool is_sparse(const Grouping& grouping) {
  return !is_gpu(grouping.index.device) && !grouping.is_indptr && is_sparse(grouping.shape);
}

/// For a sparse grouping: calls `passes(engine, used)` with an engine for the compact tensors.
template <class Passes>
void with_used_segments(const Grouping& grouping, const Context& context, const Passes& passes) {
  cpu::Call::run(context, [&](cpu::Call& call) {
    const on_cpu::UsedSegments used(call, grouping);
    passes(*make_engine(call, used.grouping()), used);
  });
}

}  // namespace tilewright::scatter
