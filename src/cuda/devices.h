// The machine's GPUs, and what tilewright keeps for each.
#pragma once

#include "cuda/index_report.h"
#include "cuda/runtime.h"

namespace tilewright::cuda {

/// Found on first use. In a build without CUDA it says so.
const Installation& installation();

/// The tier that `TILEWRIGHT_CUDA_TIER` asks for; throws if that names none.
Tier chosen_tier();

/// `source` says where the name came from.
Tier tier_named(std::string_view name, std::string_view source);

struct DeviceState {
  Gpu gpu;
  IndexReport* report;
};

/// Sets the device up on first use. Throws if there is none of that number that can run the chosen
/// tier.
DeviceState use_device(const char* op, int index);

/// Throws the IndexError that a kernel has left behind, once.
void throw_deferred_error();

}  // namespace tilewright::cuda
