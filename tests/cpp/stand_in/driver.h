// What tests can see and change of the stand-in's two GPUs: 0 is like a small H100, and 1 has
// compute capability 8.6. Work runs when it is enqueued, unless it is being captured.
#pragma once

#include <set>
#include <string>
#include <utility>

#include "cuda_runtime.h"

namespace stand_in {

using Work = std::function<void()>;

cudaError_t enqueue(cudaStream_t stream, Work work);

/// `bind` copies the kernel's argument, as a launch does.
const void* register_kernel(const char* name, Work (*bind)(const void* args));

std::vector<std::string> kernels_never_launched();

/// Each device and stream that has been given work.
inline std::set<std::pair<int, cudaStream_t>> streams_used;

/// If positive, the launch that brings it to zero fails.
inline int launches_until_failure = 0;

inline int scratch_allocations = 0;  ///< That have not been freed.
inline int peak_scratch_allocations = 0;

/// How many times a pool has had to ask the driver for more memory.
inline int pool_growths = 0;

/// The bytes that all pools hold, in use or not.
std::size_t pooled_bytes();

/// Records what `body` enqueues, during which nothing may wait for a GPU. Returns the replay.
Work capture(const std::function<void()>& body);

}  // namespace stand_in
