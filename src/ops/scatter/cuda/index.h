// What scatter operators learn from an index on a GPU, before they touch any values.
#pragma once

#include "cuda/call.h"
#include "ops/scatter/cuda/plan.h"

namespace tilewright::scatter {

/// `first_bad` is left for the caller to point at zeroed memory.
CheckedIndex checked_index(cuda::Call& call, const Problem& problem);

SortedEntries sort_index(cuda::Call& call, CheckedIndex index, const CudaMeanPlan& plan);

}  // namespace tilewright::scatter
