// Implements the stand-in GPUs that driver.h describes.
#include "driver.h"

#include <algorithm>
#include <cstdlib>
#include <list>
#include <memory>
#include <span>

#include "driver_contexts.h"

struct CUmemPoolHandle_st {  // NOLINT(readability-identifier-naming): CUDA chose the name
  int device;
  std::uint64_t release_threshold = 0;
  std::size_t reserved = 0;
  std::size_t used = 0;
};

namespace stand_in {
namespace {

struct KernelRecord {
  const char* name;
  Work (*bind)(const void*);
  bool launched = false;
};

auto& kernels() {
  static std::map<const void*, KernelRecord> all;
  return all;
}

struct Graph {
  std::vector<Work> nodes;
  std::vector<std::shared_ptr<void>> memory;
};

cudaError_t last_error = cudaSuccess;
cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
Graph* capturing = nullptr;
std::list<CUmemPoolHandle_st> pools;
std::map<void*, std::pair<cudaMemPool_t, std::size_t>> taken_from_pools;

const cudaDeviceProp& working_device() { return devices.at(working_context().device); }

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t unless_capturing() {
  return capturing != nullptr ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

/// For calls that a capture on any thread forbids. A library never knows that there is none.
cudaError_t unless_another_thread_may_capture() {
  return capture_mode == cudaStreamCaptureModeRelaxed ? cudaSuccess
                                                      : fail(cudaErrorStreamCaptureUnsupported);
}

/// Every wait gives the driver what pools hold beyond their thresholds.
cudaError_t wait_and_trim_pools() {
  for (CUmemPoolHandle_st& pool : pools) {
    pool.reserved = std::max(pool.used, std::min(pool.reserved, pool.release_threshold));
  }
  return unless_capturing();
}

void* allocate_poisoned(std::size_t bytes) {
  void* address = nullptr;
  if (posix_memalign(&address, 256, bytes) != 0) fault("out of memory");
  return std::memset(address, 0xff, bytes);
}

/// The limits are those in the documentation of cuTensorMapEncodeTiled.
int encode_map(CUtensorMap* map, int, cuuint32_t rank, void* data, const cuuint64_t* shape,
               const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, int,
               int swizzle, int, int) {
  *map = {static_cast<const std::uint8_t*>(data), {1, 1, 1}, {}, {1, 1, 1}, swizzle != 0};
  bool valid = reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && box[0] % 16 == 0 &&
               (swizzle == 0 || box[0] <= 128);
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    map->shape[axis] = shape[axis];
    map->box[axis] = box[axis];
    valid =
        valid && shape[axis] > 0 && shape[axis] <= 1ULL << 32 && box[axis] > 0 && box[axis] <= 256;
    if (axis == 0) continue;
    const cuuint64_t stride = map->strides[axis - 1] = strides[axis - 1];
    valid = valid && stride % 16 == 0 && stride < 1ULL << 40 &&
            stride >= shape[axis - 1] * (axis > 1 ? strides[0] : 1);
  }
  return valid ? CUDA_SUCCESS : 1;
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, Work work) {
  streams_used.emplace(working_context().device, stream);
  if (capturing != nullptr) {
    capturing->nodes.push_back(std::move(work));
  } else {
    work();
  }
  return cudaSuccess;
}

const void* register_kernel(const char* name, Work (*bind)(const void*)) {
  // Not by name: Clang gives all instances of a template the same one.
  return kernels().emplace(reinterpret_cast<void*>(bind), KernelRecord{name, bind}).first->first;
}

std::vector<std::string> kernels_never_launched() {
  std::vector<std::string> names;
  for (const auto& [address, kernel] : kernels()) {
    if (!kernel.launched) names.emplace_back(kernel.name);
  }
  return names;
}

std::size_t pooled_bytes() {
  std::size_t bytes = 0;
  for (const CUmemPoolHandle_st& pool : pools) bytes += pool.reserved;
  return bytes;
}

Work capture(const std::function<void()>& body) {
  Graph graph;
  {
    const std::unique_ptr<Graph, void (*)(Graph*)> ends(capturing = &graph,
                                                        [](Graph*) { capturing = nullptr; });
    body();
  }
  return [graph] {
    for (const Work& node : graph.nodes) node();
  };
}

}  // namespace stand_in

using namespace stand_in;

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorLaunchFailure) return "unspecified launch failure";
  return error == cudaErrorStreamCaptureUnsupported ? "not permitted while capturing"
                                                    : "invalid argument";
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(devices.size());
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = devices.at(device);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (std::cmp_greater(value, working_device().sharedMemPerBlockOptin)) {
    return fail(cudaErrorInvalidValue);
  }
  working_context().allowed_shared_memory[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* /*kernel*/,
                                           const cudaLaunchConfig_t* config) {
  *clusters = working_context().multiprocessors / static_cast<int>(config->gridDim.x);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  const bool fails = launches_until_failure == 1;
  launches_until_failure = std::max(launches_until_failure - 1, 0);
  if (fails) return fail(cudaErrorLaunchFailure);
  Grid launched{config->gridDim, config->blockDim, 1, config->dynamicSmemBytes};
  for (const cudaLaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (working_device().major < 9) return fail(cudaErrorInvalidValue);
    if (attribute.id == cudaLaunchAttributeClusterDimension) {
      launched.cluster = attribute.val.clusterDim.x;
    }
  }
  CUctx_st& context = working_context();
  const unsigned threads = launched.threads.x * launched.threads.y;
  const std::size_t allowed = context.allowed_shared_memory[kernel];
  if (threads % 32 != 0 || threads > 1024 || launched.cluster > 8 || launched.blocks.x == 0 ||
      launched.blocks.x % launched.cluster != 0 ||
      std::cmp_greater(launched.cluster, context.multiprocessors) ||
      launched.shared_bytes > std::max<std::size_t>(allowed, 48 << 10)) {
    return fail(cudaErrorInvalidValue);
  }
  KernelRecord& record = kernels().at(kernel);
  record.launched = true;
  ++context.launches;
  return enqueue(config->stream, [launched, body = record.bind(args[0])] { run(launched, body); });
}

cudaError_t cudaMemsetAsync(void* address, int value, std::size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(address, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, int /*kind*/,
                            cudaStream_t stream) {
  if (capturing != nullptr) return unless_capturing();
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return wait_and_trim_pools(); }

cudaError_t cudaDeviceSynchronize() {
  ++working_context().waits;
  return wait_and_trim_pools();
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = &pools.emplace_back(CUmemPoolHandle_st{properties->location.id});
  return unless_another_thread_may_capture();
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, int /*attribute*/, void* value) {
  std::memcpy(&pool->release_threshold, value, sizeof pool->release_threshold);
  return unless_another_thread_may_capture();
}

cudaError_t cudaMallocFromPoolAsync(void** address, std::size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  if (const cudaError_t error = unless_another_thread_may_capture()) return error;
  if (pool->device != working_context().device) fault("that pool is another device's");
  streams_used.emplace(pool->device, stream);
  peak_scratch_allocations = std::max(peak_scratch_allocations, ++scratch_allocations);
  *address = allocate_poisoned(bytes);
  if (capturing != nullptr) return cudaSuccess;  // The graph owns this memory.
  taken_from_pools[*address] = {pool, bytes};
  pool->used += bytes;
  if (pool->used > pool->reserved) ++pool_growths;
  pool->reserved = std::max(pool->reserved, pool->used);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  if (const cudaError_t error = unless_another_thread_may_capture()) return error;
  streams_used.emplace(working_context().device, stream);
  --scratch_allocations;
  if (const auto taken = taken_from_pools.extract(address)) {
    const auto [pool, bytes] = taken.mapped();
    pool->used -= bytes;
  }
  const std::shared_ptr<void> owner(address, std::free);
  if (capturing != nullptr) capturing->memory.push_back(owner);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  if (capturing != nullptr && capture_mode != cudaStreamCaptureModeRelaxed)
    return unless_capturing();
  *address = allocate_poisoned(bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, std::size_t /*bytes*/, unsigned /*flags*/) {
  working_context().registered_memory.push_back(address);
  return unless_another_thread_may_capture();
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned /*flags*/) {
  *on_device = on_host;
  const bool is_mapped = std::ranges::count(working_context().registered_memory, on_host) > 0;
  return is_mapped ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, int /*flags*/) {
  *function = std::string_view(name) == "cuTensorMapEncodeTiled"
                  ? reinterpret_cast<void*>(encode_map)
                  : context_function(name);
  return cudaSuccess;
}
