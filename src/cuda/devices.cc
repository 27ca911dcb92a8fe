// Chooses the tier of kernels, sets GPUs up on first use, and throws the errors that kernels
// report.
#include "cuda/devices.h"

#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/build.h"
#include "core/checks.h"
#include "test_switches.h"
#include "tilewright/context.h"

namespace tilewright {
namespace cuda {
namespace {

/// The Hopper tier may become the default once it has passed tools/gpu_run.sh on a Hopper GPU.
constexpr Tier default_tier = Tier::portable;
constexpr const char* tier_variable = "TILEWRIGHT_CUDA_TIER";

std::mutex mutex;

/// This map is never destroyed, nor are the reports that it points to, since a kernel may still
/// write a report while the process exits.
auto& devices_in_use = *new std::map<int, DeviceState>;

void require_device(const Checks& check, int index) {
  const Installation& found = installation();
  if (found.gpus.empty()) {
    check.fail<DeviceError>("cuda:", index, " cannot be used: ", found.reason);
  }
  if (index < 0 || index >= std::ssize(found.gpus)) {
    check.fail<DeviceError>("cuda:", index, " cannot be used: this machine has ",
                            counted(std::ssize(found.gpus), "GPU"));
  }
  const Gpu& gpu = found.gpus[static_cast<std::size_t>(index)];
  if (!gpu.can_run(chosen_tier())) {
    check.fail<DeviceError>("cuda:", index, " cannot be used: the ", name_of(chosen_tier()),
                            " tier needs compute capability ",
                            chosen_tier() == Tier::hopper ? "9.0" : "8.0 or later", ", and ",
                            gpu.name, " has ", gpu.capability / 10, '.', gpu.capability % 10);
  }
}

DeviceState set_up([[maybe_unused]] const char* op, int index) {
  DeviceState state{installation().gpus[static_cast<std::size_t>(index)], nullptr};
  if constexpr (has_cuda) {
    const Stream stream(op, index, nullptr);
    Gpu& gpu = state.gpu;
    for (int size = 2; size <= max_cluster && gpu.can_run(Tier::hopper); ++size) {
      gpu.clusters[static_cast<std::size_t>(size)] =
          stream.resident_clusters(size, gpu.shared_memory);
    }
    state.report = new (stream.allocate_mapped(sizeof(IndexReport))) IndexReport;
  }
  return state;
}

}  // namespace

const Installation& installation() {
  static const Installation found = [] {
    if constexpr (has_cuda) return query_installation();
    return Installation{"", {}, "tilewright was built without CUDA"};
  }();
  return found;
}

Tier tier_named(std::string_view name, std::string_view source) {
  for (const Tier tier : {Tier::portable, Tier::hopper}) {
    if (name_of(tier) == name) return tier;
  }
  throw ValueError(text(source, " must be portable or hopper, got '", name, "'"));
}

Tier chosen_tier() {
  static const Tier tier = [] {
    const char* name = std::getenv(tier_variable);
    return name != nullptr && *name != '\0' ? tier_named(name, tier_variable) : default_tier;
  }();
  return test_switches::cuda_tier.value_or(tier);
}

DeviceState use_device(const char* op, int index) {
  require_device(Checks(op), index);
  const std::scoped_lock lock(mutex);
  auto known = devices_in_use.find(index);
  if (known == devices_in_use.end()) known = devices_in_use.emplace(index, set_up(op, index)).first;
  known->second.gpu.tier = chosen_tier();
  return known->second;
}

void throw_deferred_error() {
  const std::scoped_lock lock(mutex);
  for (const auto& [index, device] : devices_in_use) {
    const std::atomic_ref state(device.report->state);
    if (state.load() != IndexReport::ready) continue;
    const IndexReport::Finding found = device.report->finding;
    state.store(IndexReport::empty);
    Checks(found.op).bad_index(found.name, unravel(found.position, found.shape), found.value,
                               found.allowed);
  }
}

}  // namespace cuda

void synchronize() {
  if constexpr (has_cuda) {
    const auto devices = [] {  // Copy the map, so that other threads can launch while we wait.
      const std::scoped_lock lock(cuda::mutex);
      return cuda::devices_in_use;
    }();
    for (const auto& [index, device] : devices) {
      cuda::Stream("synchronize", index, nullptr).wait_for_device();
    }
    cuda::throw_deferred_error();
  }
}

}  // namespace tilewright
