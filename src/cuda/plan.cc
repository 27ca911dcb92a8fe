// Describes GPUs and launches, for plans and their printed summaries.
#include "cuda/plan.h"

#include "core/text.h"

namespace tilewright::cuda {

std::string_view name_of(Tier tier) { return tier == Tier::hopper ? "hopper" : "portable"; }

void Gpu::set_multiprocessors(int64_t count) {
  multiprocessors = count;
  for (int size = 1; size <= max_cluster; ++size) {
    clusters[static_cast<std::size_t>(size)] = count / size;
  }
}

Gpu Gpu::h100() {
  Gpu gpu{.name = "an assumed H100", .capability = 90, .shared_memory = 227 << 10};
  gpu.set_multiprocessors(132);
  return gpu;
}

std::ostream& operator<<(std::ostream& stream, const Gpu& gpu) {
  return stream << gpu.name << " (" << counted(gpu.multiprocessors, "multiprocessor") << ", "
                << gpu.shared_memory << " bytes of shared memory, " << name_of(gpu.tier)
                << " tier)";
}

std::ostream& operator<<(std::ostream& stream, const Launch& launch) {
  stream << launch.kernel << ": " << counted(launch.blocks, "block") << " of ";
  if (launch.groups > 1) stream << launch.groups << " x ";
  stream << counted(launch.threads, "thread");
  if (launch.cluster > 1) stream << ", in clusters of " << launch.cluster;
  if (launch.shared_bytes > 0) stream << ", " << launch.shared_bytes << " bytes of shared memory";
  return stream;
}

}  // namespace tilewright::cuda
