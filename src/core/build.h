// What this build has. CMake defines TILEWRIGHT_CUDA only for the files that may choose a back
// end, which are its `dispatch_sources`.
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
