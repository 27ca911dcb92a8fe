// The library's only source of threads. It wraps OpenMP, so that tilewright shares PyTorch's pool.
// Every worker runs in the default floating-point mode.
#pragma once

#include "core/arithmetic.h"
#include "tilewright/context.h"

namespace tilewright::cpu {

inline constexpr int max_threads = 1024;

/// The most threads that a call with this context uses.
int thread_count(const Context& context);

/// The type-erased implementation of `parallel_for`.
void run_workers(int64_t workers, const void* closure, void (*body)(const void*, int64_t));

/// Calls `body(worker)` once for each worker, and returns when all stores are visible. Workers may
/// share a thread, so they must not wait for each other. `body` must not throw.
template <class Body>
void parallel_for(int64_t workers, const Body& body) {
  run_workers(workers, &body, [](const void* closure, int64_t worker) {
    (*static_cast<const Body*>(closure))(worker);
  });
}

}  // namespace tilewright::cpu
