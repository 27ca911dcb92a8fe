// Sets contexts up on first use, and throws the errors that their kernels report.
#include "cuda/contexts.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "core/checks.h"
#include "cuda/devices.h"

namespace tilewright::cuda {
namespace {

std::mutex mutex;

struct KnownContext {
  int device;
  DeviceState state;
  IndexReport* report_on_host;
};

/// This map is never destroyed, nor are the reports that it points to, since a kernel may still
/// write a report while the process exits.
auto& contexts_in_use = *new std::map<Stream::ContextKey, KnownContext>;

/// A green context has only some of its GPU's multiprocessors, so each context is asked anew.
KnownContext set_up(const Stream& stream) {
  Gpu gpu = installation().gpus[static_cast<std::size_t>(stream.device_index())];
  if (const int64_t own = stream.multiprocessors(); own > 0) gpu.set_multiprocessors(own);
  for (int size = 2; size <= max_cluster && gpu.can_run(Tier::hopper); ++size) {
    int64_t& clusters = gpu.clusters[static_cast<std::size_t>(size)];
    clusters = std::min(clusters, stream.resident_clusters(size, gpu.shared_memory));
  }
  const Stream::Mapping report = stream.allocate_mapped(sizeof(IndexReport));
  return {stream.device_index(),
          {gpu, static_cast<IndexReport*>(report.on_device)},
          new (report.on_host) IndexReport};
}

}  // namespace

DeviceState use_context(const Stream& stream) {
  const Stream::ContextKey key = stream.context_key();
  const std::scoped_lock lock(mutex);
  auto known = contexts_in_use.find(key);
  if (known == contexts_in_use.end()) known = contexts_in_use.emplace(key, set_up(stream)).first;
  DeviceState state = known->second.state;
  state.gpu.tier = chosen_tier(state.gpu);
  return state;
}

void wait_for_devices_in_use(const char* op) {
  std::set<int> devices;
  {  // Other threads may launch while we wait.
    const std::scoped_lock lock(mutex);
    for (const auto& [key, context] : contexts_in_use) devices.insert(context.device);
  }
  for (const int device : devices) wait_for_device(op, device);
}

void throw_deferred_error() {
  const std::scoped_lock lock(mutex);
  for (const auto& [key, context] : contexts_in_use) {
    const std::atomic_ref state(context.report_on_host->state);
    if (state.load() != IndexReport::ready) continue;
    const IndexReport::Finding found = context.report_on_host->finding;
    state.store(IndexReport::empty);
    Checks(found.op).bad_index(found.name, unravel(found.position, found.shape), found.value,
                               found.allowed);
  }
}

}  // namespace tilewright::cuda
