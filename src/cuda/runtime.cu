// Implements runtime.h on the CUDA runtime and driver.
#include "cuda/runtime.h"

#include <cudaTypedefs.h>
#include <cuda_runtime.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <new>

#include "core/text.h"
#include "cuda/driver_calls.cuh"
#include "cuda/ptx.cuh"
#include "tilewright/error.h"

namespace tilewright::cuda {
namespace {

cudaStream_t as_stream(void* handle) { return static_cast<cudaStream_t>(handle); }

std::string version_text(int version) { return text(version / 1000, '.', version % 1000 / 10); }

std::string why_no_gpu(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return text("the NVIDIA driver supports CUDA ", version_text(driver), ", and this build needs ",
              CUDART_VERSION / 1000, ".0");
}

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

/// Returns the device's pool of scratch memory, which belongs to no context. CUDA's default pool
/// gives its memory back at every synchronisation, and is not ours to change.
cudaMemPool_t scratch_pool(const Stream& stream) {
  constexpr std::uint64_t memory_for_each_kept_byte = 16;
  static std::mutex mutex;
  static auto& pools = *new std::map<int, cudaMemPool_t>;  // A call may come as the process exits.
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[stream.device_index()];
  if (pool != nullptr) return pool;

  constexpr const char* action = "making a pool of scratch memory";
  cudaDeviceProp device{};
  stream.check(cudaGetDeviceProperties(&device, stream.device_index()), action);
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, stream.device_index()};
  cudaMemPool_t made = nullptr;
  stream.check(cudaMemPoolCreate(&made, &properties), action);
  std::uint64_t kept = device.totalGlobalMem / memory_for_each_kept_byte;
  stream.check(cudaMemPoolSetAttribute(made, cudaMemPoolAttrReleaseThreshold, &kept), action);
  return pool = made;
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

void wait_for_device(const char* op, int device) {
  const bool has_primary = has_primary_context(device);
  int current_device = 0;
  const bool is_current = current_context() != nullptr &&
                          succeeded(cudaGetDevice(&current_device)) && current_device == device;
  if (!has_primary && !is_current) return;
  const Stream stream(op, device, nullptr);
  stream.check(cudaDeviceSynchronize(), "waiting");
  if (!has_primary || !is_current) return;
  stream.check(cudaSetDevice(device), "selecting the device");
  stream.check(cudaDeviceSynchronize(), "waiting");
}

// cudaSetDevice always binds the primary context, even on the device that is already current, and
// so would evict a green context or one of the caller's own.
Stream::Stream(const char* op, int device, void* stream)
    : op_(op), device_(device), stream_(stream), callers_context_(current_context()) {
  check(cudaGetDevice(&callers_device_), "finding the current device");
  if (callers_context_ == nullptr || callers_device_ != device_) {
    check(cudaSetDevice(device_), "selecting the device");
  }
  context_ = current_context();
}

Stream::~Stream() {
  if (callers_context_ != nullptr) {
    make_current(callers_context_);
  } else if (callers_device_ != device_ && has_primary_context(callers_device_)) {
    // Selecting an unused device would create a context there, which takes hundreds of megabytes.
    succeeded(cudaSetDevice(callers_device_));
  }
}

void* Stream::handle() const {
  check(make_current(context_) ? cudaSuccess : cudaErrorInvalidValue, "selecting the context");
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
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, as_stream(handle())),
        "reading a result");
  check(cudaStreamSynchronize(as_stream(stream_)), "waiting for a result");
}

Stream::ContextKey Stream::context_key() const { return {context_, id_of(context_)}; }

// cudaHostAlloc's memory would vanish with the context. The pages are shared rather than private,
// so that a fork cannot move the host's copy away from the one that the GPU writes.
Stream::Mapping Stream::allocate_mapped(int64_t bytes) const {
  const OutsideCapture allowed;
  Mapping mapping{mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
                  nullptr};
  if (mapping.on_host == MAP_FAILED) throw std::bad_alloc();
  const cudaError_t status = cudaHostRegister(mapping.on_host, bytes, cudaHostRegisterMapped);
  if (status != cudaSuccess) munmap(mapping.on_host, bytes);
  check(status, "mapping host memory");
  check(cudaHostGetDevicePointer(&mapping.on_device, mapping.on_host, 0), "mapping host memory");
  return mapping;
}

int64_t Stream::multiprocessors() const {
  const OutsideCapture allowed;
  return multiprocessors_of(context_);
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

// While this stream is being captured, these two become nodes of the graph, which then owns the
// memory. `OutsideCapture` keeps them from spoiling the capture of another stream.
void* Stream::do_allocate(std::size_t bytes, std::size_t /*alignment*/) {
  const OutsideCapture allowed;
  void* address = nullptr;
  check(cudaMallocFromPoolAsync(&address, bytes, scratch_pool(*this), as_stream(stream_)),
        "allocating scratch memory");
  return address;
}

void Stream::do_deallocate(void* address, std::size_t /*bytes*/, std::size_t /*alignment*/) {
  const OutsideCapture allowed;
  succeeded(cudaFreeAsync(address, as_stream(stream_)));
}

}  // namespace tilewright::cuda
