// How many blocks of a launch a GPU runs at once, for the plans that size a grid to fill it.
#pragma once

#include <algorithm>

#include "cuda/architecture.h"
#include "cuda/plan.h"

namespace tilewright::cuda {

/// CUDA keeps this much shared memory for itself in every block. A multiprocessor has that much
/// more than `Gpu::shared_memory`.
inline constexpr int64_t reserved_shared_bytes = 1024;

/// Returns how many blocks of `launch` share a multiprocessor, if the kernel's launch bounds leave
/// registers for `bound` blocks.
inline int resident_blocks(const Gpu& gpu, const Launch& launch, int bound) {
  const int64_t by_memory =
      (gpu.shared_memory + reserved_shared_bytes) / (launch.shared_bytes + reserved_shared_bytes);
  const int wanted = static_cast<int>(std::min<int64_t>(bound, by_memory));
  return architecture_of(gpu.capability).resident_blocks(launch.threads * launch.groups, wanted);
}

}  // namespace tilewright::cuda
