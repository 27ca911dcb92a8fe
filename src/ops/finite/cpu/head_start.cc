// Scans the first tensors of a long list on a second thread, while the caller is still taking
// views of the rest. Lists of small tensors, such as the gradients of a model's biases, are checked
// about 1.3 times as fast for it. Lists of large ones gain nothing.
#include <atomic>
#include <exception>
#include <thread>

#include "cpu/call.h"
#include "cpu/team_limit.h"
#include "ops/finite/cpu/scan.h"
#include "ops/finite/non_finite_check.h"

namespace tilewright::finite {

using namespace on_cpu;

namespace {

/// How many entries the caller has completed. The count is published only once a batch, because
/// each update moves a cache line between cores.
struct alignas(64) Supply {
  static constexpr std::size_t batch = 32;

  std::atomic<std::size_t> entries = 0;
  std::atomic<bool> has_ended = false;
};

/// Scans entries as they arrive. It stops at a tensor that is large or has gaps, which would keep
/// the caller waiting and is better shared by all workers.
Progress follow(const Kernels& kernels, const ScanList::Entry* entries, const Supply& supply) {
  constexpr int64_t most_bytes = 128 << 10;
  Progress done;
  std::size_t complete = 0;
  while (!done.found && !supply.has_ended.load(std::memory_order_relaxed)) {
    if (done.tensors + tensors_ahead >= complete) {
      complete = supply.entries.load(std::memory_order_acquire);
      if (done.tensors + tensors_ahead >= complete) std::this_thread::yield();
      continue;
    }
    const ScanList::Entry& entry = entries[done.tensors];
    if (entry.has_gaps() || entry.bytes > most_bytes) break;
    done.found = scan_dense(kernels, {entries, complete}, done.tensors++, {0, entry.bytes});
  }
  return done;
}

}  // namespace

Progress scan_while_adding(ScanList& list, const std::function<bool()>& add_next,
                           const Context& context) {
  if (list.entries().empty() || list.device().kind != DeviceKind::cpu ||
      cpu::usable_threads(context) < 2)
    return {};
  const Kernels& kernels = cpu::kernels_for<Kernels>(cpu::machine().isa);
  const ScanList::Entry* entries = list.entries().data();
  Supply supply;
  Progress done;
  std::exception_ptr failure;
  cpu::parallel_for(2, [&](int64_t worker) {
    if (worker == 1) {
      done = follow(kernels, entries, supply);
      return;
    }
    try {
      while (!list.is_full() && add_next()) {
        const std::size_t count = list.entries().size();
        if (count % Supply::batch == 0) supply.entries.store(count, std::memory_order_release);
      }
    } catch (...) {
      failure = std::current_exception();
    }
    supply.has_ended = true;
  });
  if (failure) std::rethrow_exception(failure);
  return done;
}

}  // namespace tilewright::finite
