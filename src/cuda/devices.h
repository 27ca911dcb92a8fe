// The machine's GPUs, and what tilewright keeps for each.
#pragma once

#include "cuda/index_report.h"
#include "cuda/runtime.h"

namespace tilewright::cuda {

/// Queries CUDA on first use. A build without CUDA finds no GPUs, and gives that as the reason.
const Installation& installation();

/// The tier that `TILEWRIGHT_CUDA_TIER` names, or the default if it is unset. Throws if the name is
/// unknown.
Tier chosen_tier();

/// Throws if the name is unknown. `source` tells the user where the name came from.
Tier tier_named(std::string_view name, std::string_view source);

struct DeviceState {
  Gpu gpu;
  IndexReport* report;
};

/// Sets the device up on first use. Throws if it does not exist, or cannot run the chosen tier.
DeviceState use_device(const char* op, int index);

/// If a kernel has reported a bad index, clears the report and throws it as an IndexError.
void throw_deferred_error();

}  // namespace tilewright::cuda
