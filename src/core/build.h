// What this build has. Only the files that choose a back end include it.
#pragma once

#include "tilewright/tensor.h"

namespace tilewright {

#ifdef TILEWRIGHT_CUDA
constexpr bool has_cuda = true;
#else
constexpr bool has_cuda = false;
#endif

constexpr bool is_gpu(Device device) { return device.kind == DeviceKind::cuda; }

}  // namespace tilewright
