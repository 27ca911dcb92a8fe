// The CUDA runtime, as far as tilewright uses it. Every failure is an exception.
#pragma once

#include <memory_resource>
#include <span>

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

/// One stream of one device. That device stays current for as long as this object lives. As a
/// memory resource, it allocates in stream order. No member waits for the GPU unless its comment
/// says so.
class Stream : public std::pmr::memory_resource {
 public:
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

  /// Waits for all the device's streams.
  void wait_for_device() const;

  /// Host memory that kernels can write. It is never freed.
  void* allocate_mapped(int64_t bytes) const;

  /// Asks the device for `Gpu::clusters[size]`. Returns 0 if it cannot run such clusters.
  int64_t resident_clusters(int size, int64_t shared_memory) const;

  TensorMap tensor_map(const ByteTensor& tensor) const;

  /// Throws unless `status`, a `cudaError_t`, is success.
  void check(int status, const char* action) const;

  /// Returns the `cudaStream_t`. It also selects the device again, since the caller's allocator may
  /// have left another one current.
  void* handle() const;

  const char* op() const { return op_; }

 private:
  void enqueue(const Launch& launch, const void* kernel, const void* args) const;

  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* address, std::size_t bytes, std::size_t alignment) override;
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  const char* op_;
  int device_;
  int previous_device_ = 0;
  void* stream_;
};

}  // namespace tilewright::cuda
