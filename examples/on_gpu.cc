// The same calls on device pointers, in the caller's stream.
#include <cuda_runtime.h>
#include <tilewright/error.h>
#include <tilewright/softmax.h>

#include <array>
#include <cstdio>

namespace tw = tilewright;

int main() {
  std::array<float, 4> host{1, 3, 0.25F, 0.75F};  // dy, then y
  void* memory = nullptr;
  cudaStream_t stream = nullptr;
  if (cudaMalloc(&memory, sizeof host) != cudaSuccess || cudaStreamCreate(&stream) != cudaSuccess) {
    std::puts("there is no GPU");
    return 77;
  }
  cudaMemcpyAsync(memory, host.data(), sizeof host, cudaMemcpyHostToDevice, stream);

  constexpr tw::Device gpu{tw::DeviceKind::cuda, 0};
  const tw::MutableTensorView dy(memory, tw::DType::float32, {2}, gpu);
  const tw::TensorView y(static_cast<float*>(memory) + 2, tw::DType::float32, {2}, gpu);
  tw::softmax_grad(dy, y, dy, -1, {.stream = stream});

  cudaMemcpyAsync(host.data(), memory, sizeof host, cudaMemcpyDeviceToHost, stream);
  tw::synchronize();
  std::printf("dx = [%g, %g]\n", host[0], host[1]);
  return host[0] == -0.375F && host[1] == 0.375F ? 0 : 1;
}
