// Mapped host memory, so that the tests fill and read a GPU's tensors as they do a CPU's.
#include <cuda_runtime.h>

#include "support/tensor.h"

namespace tilewright::test {
namespace {

class MappedMemory final : public std::pmr::memory_resource {
 public:
  MappedMemory() noexcept { gpu_memory = this; }

 private:
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    void* address = nullptr;
    if (cudaHostAlloc(&address, bytes, cudaHostAllocPortable | cudaHostAllocMapped) !=
        cudaSuccess) {
      throw std::bad_alloc();
    }
    return address;
  }

  void do_deallocate(void* address, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    cudaDeviceSynchronize();
    cudaFreeHost(address);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

MappedMemory mapped_memory;

}  // namespace
}  // namespace tilewright::test
