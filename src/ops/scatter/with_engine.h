// How a scatter operator reaches its back end.
#pragma once

#include "ops/dispatch.h"
#include "ops/scatter/scatter_engine.h"

namespace tilewright::scatter {

/// Calls `passes(engine)` with the engine of the device that the index is on. A pass may read the
/// tables of earlier ones but not their outputs, which are complete only when this returns.
template <class Passes>
void with_engine(const Grouping& grouping, const Context& context, const Passes& passes) {
  dispatch(grouping.op, grouping.index.device, context,
           [&](auto& call) { passes(*make_engine(call, grouping)); });
}

}  // namespace tilewright::scatter
