// Implements runtime.h on the CUDA runtime and driver.
#include "cuda/runtime.h"

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <cstring>
#include <new>

#include "core/text.h"
#include "cuda/ptx.cuh"
#include "tilewright/error.h"

namespace tilewright::cuda {
namespace {

cudaStream_t as_stream(void* handle) { return static_cast<cudaStream_t>(handle); }

/// Also clears a failure, which CUDA would otherwise remember and report to our caller as its own.
bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

/// Driver functions are looked up rather than linked, so that the library loads without a driver.
/// Returns null if the function is missing.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  succeeded(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function>(function);
}

bool has_context(int device) {
  static const auto get_state =
      driver_function<PFN_cuDevicePrimaryCtxGetState_v7000>("cuDevicePrimaryCtxGetState");
  unsigned flags = 0;
  int active = 0;
  return get_state == nullptr || get_state(device, &flags, &active) != CUDA_SUCCESS || active != 0;
}

std::string version_text(int version) { return text(version / 1000, '.', version % 1000 / 10); }

std::string why_no_gpu(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return text("the NVIDIA driver supports CUDA ", version_text(driver), ", and this build needs ",
              CUDART_VERSION / 1000, ".0");
}

/// While this lives, the thread may make set-up calls that a graph capture would forbid. They do
/// not become part of the graph.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class Configuration {
 public:
  Configuration(const Launch& launch, void* stream) {
    config_.gridDim = dim3(static_cast<unsigned>(launch.blocks));
    config_.blockDim = dim3(launch.threads, launch.groups);
    config_.dynamicSmemBytes = launch.shared_bytes;
    config_.stream = as_stream(stream);
    config_.attrs = attributes_;
    if (launch.cluster > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(launch.cluster), 1, 1};
    }
    if (launch.overlaps) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[2]{};
};

cudaError_t allow_shared_memory(const void* kernel, int64_t bytes) {
  if (bytes <= 48 << 10) return cudaSuccess;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              static_cast<int>(bytes));
}

/// This kernel is never launched. It exists so that we can ask for its occupancy.
__global__ void occupant() {}

}  // namespace

Installation query_installation() {
  Installation found{.toolkit = version_text(CUDART_VERSION), .gpus = {}, .reason = {}};
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  for (int index = 0; status == cudaSuccess && index < count; ++index) {
    cudaDeviceProp properties{};
    status = cudaGetDeviceProperties(&properties, index);
    Gpu& gpu = found.gpus.emplace_back();
    gpu.name = properties.name;
    gpu.capability = (10 * properties.major) + properties.minor;
    gpu.memory = static_cast<int64_t>(properties.totalGlobalMem);
    gpu.shared_memory = static_cast<int64_t>(properties.sharedMemPerBlockOptin);
    gpu.set_multiprocessors(properties.multiProcessorCount);
  }
  if (!succeeded(status)) {
    found.gpus.clear();
    found.reason = why_no_gpu(status);
  }
  return found;
}

Stream::Stream(const char* op, int device, void* stream)
    : op_(op), device_(device), stream_(stream) {
  check(cudaGetDevice(&previous_device_), "finding the current device");
  handle();
}

Stream::~Stream() {
  // Selecting an unused device would create a context there, which takes hundreds of megabytes.
  if (previous_device_ != device_ && has_context(previous_device_)) {
    succeeded(cudaSetDevice(previous_device_));
  }
}

void* Stream::handle() const {
  check(cudaSetDevice(device_), "selecting the device");
  return stream_;
}

void Stream::check(int status, const char* action) const {
  const auto error = static_cast<cudaError_t>(status);
  if (succeeded(error)) return;
  if (error == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw DeviceError(
      text(op_, ": ", action, " failed on cuda:", device_, ": ", cudaGetErrorString(error)));
}

void Stream::enqueue(const Launch& launch, const void* kernel, const void* args) const {
  if (launch.blocks == 0) return;
  if (launch.blocks > INT32_MAX) {
    throw ValueError(text(op_, ": the job must fit 2^31 - 1 blocks, got ", launch.blocks));
  }
  void* stream = handle();
  check(allow_shared_memory(kernel, launch.shared_bytes), launch.kernel);
  // Two kernels share a multiprocessor only if they split its memory alike between L1 cache and
  // shared memory.
  if (launch.overlaps) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          launch.kernel);
  }
  void* arguments[] = {const_cast<void*>(args)};
  check(cudaLaunchKernelExC(Configuration(launch, stream).get(), kernel, arguments), launch.kernel);
}

void Stream::zero(void* address, int64_t bytes) const {
  if (bytes > 0) check(cudaMemsetAsync(address, 0, bytes, as_stream(handle())), "clearing memory");
}

void Stream::download(void* host, const void* device, int64_t bytes) const {
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, as_stream(stream_)),
        "reading a result");
  check(cudaStreamSynchronize(as_stream(stream_)), "waiting for a result");
}

void Stream::wait_for_device() const { check(cudaDeviceSynchronize(), "waiting"); }

void* Stream::allocate_mapped(int64_t bytes) const {
  const OutsideCapture allowed;
  void* address = nullptr;
  check(cudaHostAlloc(&address, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        "mapping host memory");
  return address;
}

int64_t Stream::resident_clusters(int size, int64_t shared_memory) const {
  const OutsideCapture allowed;
  const auto* kernel = reinterpret_cast<const void*>(occupant);
  const Configuration config({.blocks = size, .shared_bytes = shared_memory, .cluster = size},
                             nullptr);
  int clusters = 0;
  const bool known = succeeded(allow_shared_memory(kernel, shared_memory)) &&
                     succeeded(cudaOccupancyMaxActiveClusters(&clusters, kernel, config.get()));
  return known ? clusters : 0;
}

TensorMap Stream::tensor_map(const ByteTensor& tensor) const {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  cuuint64_t shape[3];
  cuuint32_t box[3];
  for (int axis = 0; axis < 3; ++axis) {
    shape[axis] = tensor.shape[axis];
    box[axis] = tensor.box[axis];
  }
  const cuuint64_t strides[2] = {cuuint64_t(tensor.strides[0]), cuuint64_t(tensor.strides[1])};
  const cuuint32_t steps[3] = {1, 1, 1};
  CUtensorMap map{};
  const bool encoded =
      encode != nullptr &&
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, tensor.rank, const_cast<void*>(tensor.data),
             shape, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             box[0] == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  check(encoded ? cudaSuccess : cudaErrorInvalidValue, "describing a tensor to the copy engine");
  static_assert(sizeof map == sizeof(TensorMap));
  return read<TensorMap>(&map);
}

void* Stream::do_allocate(std::size_t bytes, std::size_t /*alignment*/) {
  void* address = nullptr;
  check(cudaMallocAsync(&address, bytes, as_stream(stream_)), "allocating scratch memory");
  return address;
}

void Stream::do_deallocate(void* address, std::size_t /*bytes*/, std::size_t /*alignment*/) {
  succeeded(cudaFreeAsync(address, as_stream(stream_)));
}

}  // namespace tilewright::cuda
