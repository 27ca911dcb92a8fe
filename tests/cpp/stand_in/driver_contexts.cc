// Implements the calls of the runtime and the driver that choose and describe contexts.
#include "driver_contexts.h"

namespace stand_in {
namespace {

unsigned long long contexts_made = 0;
int selected_device = 0;

int get_primary_state(int device, unsigned* /*flags*/, int* active) {
  *active = primary_contexts.contains(device) ? 1 : 0;
  return CUDA_SUCCESS;
}

int get_current(CUcontext* context) {
  *context = current_context;
  return CUDA_SUCCESS;
}

int set_current(CUcontext context) {
  current_context = context;
  return CUDA_SUCCESS;
}

int get_id(CUcontext context, unsigned long long* id) {
  *id = context->id;
  return CUDA_SUCCESS;
}

int get_resource(CUcontext context, CUdevResource* resource, int /*type*/) {
  resource->sm.smCount = context->multiprocessors;
  return CUDA_SUCCESS;
}

}  // namespace

CUctx_st& working_context() {
  if (current_context == nullptr) cudaSetDevice(selected_device);
  return *current_context;
}

void* context_function(std::string_view name) {
  if (name == "cuDevicePrimaryCtxGetState") return reinterpret_cast<void*>(get_primary_state);
  if (name == "cuCtxGetCurrent") return reinterpret_cast<void*>(get_current);
  if (name == "cuCtxSetCurrent") return reinterpret_cast<void*>(set_current);
  if (name == "cuCtxGetId") return reinterpret_cast<void*>(get_id);
  if (name == "cuCtxGetDevResource") return reinterpret_cast<void*>(get_resource);
  fault("the driver has no function of that name");
}

}  // namespace stand_in

using namespace stand_in;

CUctx_st::CUctx_st(int on_device, int its_multiprocessors)
    : device(on_device), multiprocessors(its_multiprocessors), id(++contexts_made) {}

cudaError_t cudaGetDevice(int* device) {
  *device = current_context != nullptr ? current_context->device : selected_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  selected_device = device;
  const int multiprocessors = devices.at(device).multiProcessorCount;
  current_context = &primary_contexts.try_emplace(device, device, multiprocessors).first->second;
  return cudaSuccess;
}
