// One GPU of each architecture, with the limits that NVIDIA publishes, for the tests of plans.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/plan.h"

namespace tilewright::test {

struct KnownGpu {
  const char* name;
  int capability;
  int multiprocessors;
  int threads;        ///< On a multiprocessor.
  int shared_memory;  ///< On a multiprocessor. Each block loses 1 KB of it to CUDA.

  cuda::Gpu gpu() const {
    cuda::Gpu gpu{.name = name, .capability = capability, .shared_memory = shared_memory - 1024};
    gpu.tier = cuda::Tier::portable;
    gpu.set_multiprocessors(multiprocessors);
    return gpu;
  }

  /// How many blocks of `launch` a multiprocessor has threads and shared memory for.
  int64_t room_for(const cuda::Launch& launch, int64_t static_bytes = 0) const {
    return std::min<int64_t>(threads / (launch.threads * launch.groups),
                             shared_memory / (launch.shared_bytes + static_bytes + 1024));
  }
};

inline constexpr auto known_gpus = std::to_array<KnownGpu>({
    {"A100", 80, 108, 2048, 164 << 10},
    {"RTX 3090", 86, 82, 1536, 100 << 10},
    {"RTX 4090", 89, 128, 1536, 100 << 10},
    {"H100", 90, 132, 2048, 228 << 10},
    {"B200", 100, 148, 2048, 228 << 10},
    {"RTX 5090", 120, 170, 1536, 100 << 10},
});

}  // namespace tilewright::test
