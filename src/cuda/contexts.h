// What tilewright keeps for each CUDA context that it has worked in.
#pragma once

#include "cuda/index_report.h"
#include "cuda/runtime.h"

namespace tilewright::cuda {

/// A GPU as one context sees it.
struct DeviceState {
  Gpu gpu;
  IndexReport* report;  ///< The address that kernels write to.
};

/// Sets the stream's context up on first use.
DeviceState use_context(const Stream& stream);

/// Calls `wait_for_device` for each GPU on which a context has been set up.
void wait_for_devices_in_use(const char* op);

/// If a kernel has reported a bad index, clears the report and throws it as an IndexError.
void throw_deferred_error();

}  // namespace tilewright::cuda
