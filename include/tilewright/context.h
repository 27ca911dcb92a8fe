#pragma once

#include <memory_resource>

namespace tilewright {

/// What a call may use. The default suits most callers.
struct Context {
  /// The most CPU threads to use; 0 leaves it to `set_num_threads`. Results do not depend on it.
  int threads = 0;

  /// The `cudaStream_t` for tensors on a GPU, where a call only enqueues its work. Null is CUDA's
  /// legacy default stream. The CPU ignores it.
  void* stream = nullptr;

  /// Serves temporary memory on the tensors' device; null means the default allocator.
  /// It is called from the calling thread only, and gets everything back before the call returns.
  /// On a GPU that is before the kernels have run, so only work that follows on `stream` may use
  /// the memory again, as with the default, `cudaMallocAsync`.
  std::pmr::memory_resource* scratch = nullptr;
};

/// Sets the default number of CPU threads for the process. 0 restores OpenMP's choice.
void set_num_threads(int threads);

/// Waits for every GPU that tilewright has used. Throws the `IndexError` that a kernel has found
/// since the last one was thrown, if any.
void synchronize();

}  // namespace tilewright
