// What runtime.cu needs beneath the CUDA runtime: the driver's contexts, and the capture mode.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace tilewright::cuda {

/// Also clears a failure, which CUDA would otherwise remember and report to our caller as its own.
inline bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

/// Driver functions are looked up rather than linked, so that the library loads without a driver.
/// Returns the function as it was in that version of CUDA, or null if the driver lacks it.
template <class Function>
Function driver_function(const char* name, unsigned version = 12000) {
  void* function = nullptr;
  succeeded(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault));
  return reinterpret_cast<Function>(function);
}

/// Returns the calling thread's `CUcontext`, or null if it has none.
inline void* current_context() {
  static const auto get = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return get != nullptr && get(&context) == CUDA_SUCCESS ? context : nullptr;
}

/// Replaces the top of the thread's stack of contexts, as cudaSetDevice does.
inline bool make_current(void* context) {
  static const auto set = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  return current_context() == context ||
         (set != nullptr && set(static_cast<CUcontext>(context)) == CUDA_SUCCESS);
}

inline bool has_primary_context(int device) {
  static const auto get_state =
      driver_function<PFN_cuDevicePrimaryCtxGetState_v7000>("cuDevicePrimaryCtxGetState");
  unsigned flags = 0;
  int active = 0;
  return get_state == nullptr || get_state(device, &flags, &active) != CUDA_SUCCESS || active != 0;
}

/// Unlike a handle, an id is never used again. Returns 0 if the driver gives none.
inline std::uint64_t id_of(void* context) {
  static const auto get = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  unsigned long long id = 0;
  return get != nullptr && get(static_cast<CUcontext>(context), &id) == CUDA_SUCCESS ? id : 0;
}

/// Returns 0 if the driver does not say. Those before 12.4 cannot, and have no green contexts.
inline unsigned multiprocessors_of(void* context) {
  static const auto get =
      driver_function<PFN_cuCtxGetDevResource_v12040>("cuCtxGetDevResource", 12040);
  CUdevResource resource{};
  const bool known = get != nullptr && get(static_cast<CUcontext>(context), &resource,
                                           CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  return known ? resource.sm.smCount : 0;
}

/// While this lives, the thread may make calls that a graph capture, on any thread, would forbid.
/// Only work on a stream that is being captured becomes part of a graph.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace tilewright::cuda
