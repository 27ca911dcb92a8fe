// The resources that a call may use: CPU threads, a CUDA stream and temporary memory.
#pragma once

#include <memory_resource>

namespace tilewright {

/// Every operator takes a context as its last argument. The default suits most callers.
struct Context {
  /// The most CPU threads to use; 0 leaves it to `set_num_threads`. Results do not depend on it.
  int threads = 0;

  /// The `cudaStream_t` for tensors on a GPU, where a call only enqueues its work. Null is CUDA's
  /// legacy default stream. The CPU ignores it.
  void* stream = nullptr;

  /// Allocates temporary memory on the tensors' device; null means the default allocator. Only the
  /// calling thread uses the resource, and frees everything before the call returns. On a GPU the
  /// kernels may not have run by then, so the resource may reuse that memory only for later work on
  /// `stream`, as the default, a stream-ordered pool, does.
  std::pmr::memory_resource* scratch = nullptr;
};

/// Sets the default number of CPU threads for the process. 0 restores OpenMP's choice.
void set_num_threads(int threads);

/// Waits for every GPU that tilewright has used. If a kernel has found a bad index that has not
/// been reported yet, throws its `IndexError`.
void synchronize();

}  // namespace tilewright
