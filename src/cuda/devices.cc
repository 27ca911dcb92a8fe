// Finds the GPUs, and chooses each one's tier of kernels. A build without CUDA has this file too.
#include "cuda/devices.h"

#include <cstdlib>
#include <optional>

#include "core/build.h"
#include "core/checks.h"
#include "cuda/contexts.h"
#include "test_switches.h"
#include "tilewright/context.h"

namespace tilewright {
namespace cuda {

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

Tier chosen_tier(const Gpu& gpu) {
  static const auto named = []() -> std::optional<Tier> {
    constexpr const char* variable = "TILEWRIGHT_CUDA_TIER";
    const char* name = std::getenv(variable);
    if (name == nullptr || *name == '\0') return std::nullopt;
    return tier_named(name, variable);
  }();
  const Tier fastest = gpu.can_run(Tier::hopper) ? Tier::hopper : Tier::portable;
  return test_switches::cuda_tier.value_or(named.value_or(fastest));
}

int usable_device(const char* op, int index) {
  const Checks check(op);
  const Installation& found = installation();
  if (found.gpus.empty()) {
    check.fail<DeviceError>("cuda:", index, " cannot be used: ", found.reason);
  }
  if (index < 0 || index >= std::ssize(found.gpus)) {
    check.fail<DeviceError>("cuda:", index, " cannot be used: this machine has ",
                            counted(std::ssize(found.gpus), "GPU"));
  }
  const Gpu& gpu = found.gpus[static_cast<std::size_t>(index)];
  if (const Tier tier = chosen_tier(gpu); !gpu.can_run(tier)) {
    check.fail<DeviceError>("cuda:", index, " cannot be used: the ", name_of(tier),
                            " tier needs compute capability ",
                            tier == Tier::hopper ? "9.0" : "8.0 or later", ", and ", gpu.name,
                            " has ", gpu.capability / 10, '.', gpu.capability % 10);
  }
  return index;
}

Gpu gpu_for_calls(const char* op, int index) {
  Gpu gpu = installation().gpus[static_cast<std::size_t>(usable_device(op, index))];
  if constexpr (has_cuda) gpu = use_context(Stream(op, index, nullptr)).gpu;
  return gpu;
}

}  // namespace cuda

void synchronize() {
  if constexpr (has_cuda) {
    cuda::wait_for_devices_in_use("synchronize");
    cuda::throw_deferred_error();
  }
}

}  // namespace tilewright
