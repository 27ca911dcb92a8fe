// The exports to Python that describe the GPUs, wait for them and show a plan of their launches.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cuda/devices.h"
#include "python/exports.h"

namespace tilewright::python {
namespace {

using cuda::Tier;

nb::object text_or_none(const std::string& value) {
  return value.empty() ? nb::none() : nb::cast(value);
}

nb::dict gpu_info() {
  const cuda::Installation& found = cuda::installation();
  nb::list gpus;
  for (const cuda::Gpu& gpu : found.gpus) {
    nb::list tiers;
    for (const Tier tier : {Tier::portable, Tier::hopper}) {
      if (gpu.can_run(tier)) tiers.append(name_of(tier));
    }
    nb::dict entry;
    entry["index"] = gpus.size();
    entry["name"] = gpu.name;
    entry["capability"] = text(gpu.capability / 10, '.', gpu.capability % 10);
    entry["multiprocessors"] = gpu.multiprocessors;
    entry["memory"] = gpu.memory;
    entry["shared_memory"] = gpu.shared_memory;
    entry["tier"] = name_of(cuda::chosen_tier(gpu));
    entry["tiers"] = tiers;
    gpus.append(entry);
  }
  nb::dict info;
  info["toolkit"] = text_or_none(found.toolkit);
  info["reason"] = text_or_none(found.reason);
  info["gpus"] = gpus;
  return info;
}

void wait_for_gpus() {
  const CallInProgress in_progress;
  const nb::gil_scoped_release release;
  synchronize();
}

const Exports exports([](nb::module_& module) {
  define(module, gpu_info, "gpu_info() -> dict[str, Any]");
  define(module, wait_for_gpus, "synchronize() -> None");
});

}  // namespace

cuda::Gpu gpu_to_plan_for(Override multiprocessors, Override shared_memory) {
  cuda::Gpu gpu =
      cuda::installation().gpus.empty() ? cuda::Gpu::h100() : cuda::gpu_for_calls("plan", 0);
  gpu.tier = cuda::chosen_tier(gpu);
  if (multiprocessors) gpu.set_multiprocessors(*multiprocessors);
  gpu.shared_memory = shared_memory.value_or(gpu.shared_memory);
  return gpu;
}

nb::dict to_python(const cuda::PlanSummary& summary, const cuda::Gpu& gpu) {
  std::string lines = text(summary.op, " on ", gpu, '\n');
  for (const std::string& note : summary.notes) lines += note + '\n';
  nb::list launches;
  for (const cuda::Launch& launch : summary.launches) {
    if (launch.blocks == 0) continue;
    lines += text(launch, '\n');
    nb::dict entry;
    entry["kernel"] = launch.kernel;
    entry["blocks"] = launch.blocks;
    entry["threads"] = launch.threads * launch.groups;
    entry["shared_bytes"] = launch.shared_bytes;
    entry["cluster"] = launch.cluster;
    launches.append(entry);
  }
  nb::dict plan;
  plan["op"] = summary.op;
  plan["gpu"] = text(gpu);
  plan["notes"] = summary.notes;
  plan["launches"] = launches;
  plan["text"] = lines;
  return plan;
}

}  // namespace tilewright::python
