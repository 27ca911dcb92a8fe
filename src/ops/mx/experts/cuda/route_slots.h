// The arguments of the kernel that sorts the expert block's slots, and lists their bands.
#pragma once

#include "cuda/index_report.h"
#include "ops/mx/experts/cuda/experts_kernels.h"

namespace tilewright::mx::on_cuda {

/// With more experts than this, a block counts their slots in global memory.
inline constexpr int shared_counters = 1024;

/// The first block sorts the slots by expert. Any others pack `x`, with a thread for each word.
struct RouteArgs {
  Slots slots;
  int* counters;  ///< Room for a counter for each held expert, and one more.
  BandList gate_and_up;
  BandList later;  ///< For down, or for the products of the backward pass.
  int rows;        ///< How many rows the products have room for.
  cuda::IndexReport::Finding finding;
  cuda::IndexReport* report;

  FloatRows x;
  Panels panels;
};

cuda::Kernel<RouteArgs> route_kernel();

}  // namespace tilewright::mx::on_cuda
