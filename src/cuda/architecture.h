// What a multiprocessor of each architecture can hold. Kernels' launch bounds and plans both ask
// here, so they agree. This file is plain C++.
#pragma once

#include "cuda/constants.h"

namespace tilewright::cuda {

struct Architecture {
  int threads;  ///< The most that a multiprocessor holds at once.
  int blocks;

  /// Returns `wanted`, or fewer if a multiprocessor cannot hold so many blocks of that size.
  constexpr int resident_blocks(int block_threads, int wanted) const {
    const int most = threads / block_threads < blocks ? threads / block_threads : blocks;
    return wanted < most ? wanted : most;
  }
};

/// `capability` is 90 for 9.0. An architecture that is not listed gets the least of every limit.
constexpr Architecture architecture_of(int capability) {
  switch (capability) {
    case 80:
    case 90:
    case 100:
    case 103: return {.threads = 2048, .blocks = 32};
    case 89:
    case 110:
    case 120:
    case 121: return {.threads = 1536, .blocks = 24};
    default: return {.threads = 1536, .blocks = 16};
  }
}

#ifdef __CUDA_ARCH__
inline constexpr int compiled_capability = __CUDA_ARCH__ / 10;
#else
inline constexpr int compiled_capability = 0;
#endif

/// The second argument of `__launch_bounds__`, for a kernel that should leave registers for
/// `wanted` blocks. nvcc would ignore a bound that the architecture cannot meet.
template <int block_threads, int wanted>
inline constexpr int blocks_up_to =
    architecture_of(compiled_capability).resident_blocks(block_threads, wanted);

}  // namespace tilewright::cuda
