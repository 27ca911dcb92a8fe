// The kernels that read offsets or an index, and list the spans.
#pragma once

#include "cuda/index_report.h"
#include "ops/mx/experts/cuda/experts_kernels.h"

namespace tilewright::mx {

inline constexpr int route_threads = 512;

/// For one block. If any offset is bad, no row is in a group.
struct OffsetsArgs {
  Integers offsets;
  int groups;
  Range rows;  ///< Those to list, which the spans count from.
  SpanList list;
  cuda::IndexReport::Finding finding;
  cuda::IndexReport* report;  ///< May be null.
};

cuda::Kernel<OffsetsArgs> offsets_kernel();

/// With more experts than this, a block counts their slots in global memory.
inline constexpr int shared_counters = 1024;

/// The first block sorts the slots by expert. The others prepare `x`, a thread for each word.
struct RouteArgs {
  Slots slots;
  int* counters;  ///< One more than the held experts.
  SpanList forward;
  SpanList backward;  ///< May have no spans.
  cuda::IndexReport::Finding finding;
  cuda::IndexReport* report;

  FloatRows x;
  Slabs slabs;
};

cuda::Kernel<RouteArgs> route_kernel();

}  // namespace tilewright::mx
