// The CUDA runtime, as far as tilewright uses it. Every failure is an exception.
#pragma once

#include <memory_resource>
#include <span>
#include <utility>

#include "cuda/plan.h"
#include "cuda/tensor_map.h"

namespace tilewright::cuda {

/// What CUDA finds on this machine.
struct Installation {
  std::string toolkit;  ///< The version that this was built with; empty if none.
  std::vector<Gpu> gpus;
  std::string reason;  ///< Why there are no GPUs.
};

/// It creates no CUDA context, so `Gpu::clusters` is only an estimate.
Installation query_installation();

/// Waits for the device's primary context, which takes in its green contexts, and for the calling
/// thread's context if that is on the device. It creates no context.
void wait_for_device(const char* op, int device);

/// One stream of one device. It works in the calling thread's context if that is on the device, and
/// otherwise in the device's primary context, and gives the thread its context back at the end. As
/// a memory resource, it allocates in stream order, from a pool that tilewright keeps for the
/// device. No member waits for the GPU unless its comment says so.
class Stream : public std::pmr::memory_resource {
 public:
  /// Tells a context from all others, even from a destroyed one whose handle it has taken over.
  using ContextKey = std::pair<const void*, std::uint64_t>;

  /// `op` starts every error message.
  Stream(const char* op, int device, void* stream);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override;

  template <class Args>
  void launch(const Launch& launch, Kernel<Args> kernel, const Args& args) const {
    enqueue(launch, kernel.address, &args);
  }

  void zero(void* address, int64_t bytes) const;

  /// Copies to the host, and waits for the stream.
  void download(void* host, const void* device, int64_t bytes) const;

  ContextKey context_key() const;

  /// Memory that the host and this context's kernels share. It is never freed, so the host may go
  /// on reading it after the context has been destroyed.
  struct Mapping {
    void* on_host;
    void* on_device;
  };
  Mapping allocate_mapped(int64_t bytes) const;

  /// How many multiprocessors the context may use, which for a green context is not all of them.
  /// Returns 0 if the driver does not say.
  int64_t multiprocessors() const;

  /// Asks the context for `Gpu::clusters[size]`. Returns 0 if it cannot run such clusters.
  int64_t resident_clusters(int size, int64_t shared_memory) const;

  TensorMap tensor_map(const ByteTensor& tensor) const;

  /// Throws unless `status`, a `cudaError_t`, is success.
  void check(int status, const char* action) const;

  /// Returns the `cudaStream_t`. It also makes the context current again, since the caller's
  /// allocator may have left another one current.
  void* handle() const;

  const char* op() const { return op_; }
  int device_index() const { return device_; }

 private:
  void enqueue(const Launch& launch, const void* kernel, const void* args) const;

  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* address, std::size_t bytes, std::size_t alignment) override;
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  const char* op_;
  int device_;
  void* stream_;
  void* context_ = nullptr;
  void* callers_context_ = nullptr;
  int callers_device_ = 0;
};

}  // namespace tilewright::cuda
