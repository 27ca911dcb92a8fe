// The kernels that copy a strided tensor, and that read one to measure the memory's rate.
#include "cuda/movers.h"

#include "cuda/kernel.cuh"

namespace tilewright::cuda {
namespace {

template <class Unit>
__global__ void copy(const __grid_constant__ CopyArgs args) {
  const int64_t unit = thread_number();
  if (unit >= args.units) return;
  const auto [row, col] = divide(unit, args.row_units);
  row_at<Unit>(args.to, row)[col] = row_at<const Unit>(args.from, row)[col];
}

__global__ void __launch_bounds__(256, 4) read_vectors(const __grid_constant__ ReadArgs args) {
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x * ReadArgs::items) + threadIdx.x;
  uint4 vectors[ReadArgs::items] = {};
#pragma unroll
  for (int k = 0; k < ReadArgs::items; ++k) {
    const int64_t at = first + (k * blockDim.x);
    if (at < args.vectors) vectors[k] = __ldg(static_cast<const uint4*>(args.data) + at);
  }
  uint32_t parity = 0;
#pragma unroll
  for (const uint4& vector : vectors) parity ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  // If the reduction came after the null test, the compiler could move the loads there too, and
  // skip them.
  parity = __reduce_xor_sync(all_lanes, parity);
  if (args.parity != nullptr && lane_number() == 0) atomicXor(args.parity, parity);
}

}  // namespace

Kernel<CopyArgs> copy_kernel(int unit_bytes) {
  switch (unit_bytes) {
    case 1: return entry<copy<uint8_t>>();
    case 2: return entry<copy<uint16_t>>();
    case 4: return entry<copy<uint32_t>>();
    case 8: return entry<copy<uint2>>();
    default: return entry<copy<uint4>>();
  }
}

Kernel<ReadArgs> read_kernel() { return entry<read_vectors>(); }

}  // namespace tilewright::cuda
