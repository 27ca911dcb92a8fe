// The machine's GPUs, and the tier of kernels that each one runs.
#pragma once

#include "cuda/runtime.h"

namespace tilewright::cuda {

/// Queries CUDA on first use. A build without CUDA finds no GPUs, and gives that as the reason.
const Installation& installation();

/// The tier that `TILEWRIGHT_CUDA_TIER` names, or else the fastest that the GPU can run. Throws if
/// the name is unknown.
Tier chosen_tier(const Gpu& gpu);

/// Throws if the name is unknown. `source` tells the user where the name came from.
Tier tier_named(std::string_view name, std::string_view source);

/// Returns `index`. Throws if that GPU does not exist, or cannot run the chosen tier.
int usable_device(const char* op, int index);

/// That GPU as a call from this thread would see it, with the chosen tier.
Gpu gpu_for_calls(const char* op, int index);

}  // namespace tilewright::cuda
