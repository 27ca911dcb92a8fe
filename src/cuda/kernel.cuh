// Helpers for every kernel: a thread's place in the launch, the addresses of rows, and sums over
// lanes.
#pragma once

#include "cuda/architecture.h"
#include "cuda/ptx.cuh"
#include "cuda/rows.h"

namespace tilewright::cuda {

__device__ inline int64_t thread_number() {
  return (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x;
}

/// The block must be at least a warp wide.
__device__ inline int lane_number() { return static_cast<int>(threadIdx.x % warp_size); }

struct Division {
  int64_t quotient;
  int64_t remainder;
};

__device__ inline Division divide(int64_t dividend, const Divisor& divisor) {
  const auto quotient = static_cast<int64_t>(
      __umul64hi(2 * static_cast<uint64_t>(dividend), divisor.multiplier) >> divisor.shift);
  return {quotient, dividend - (quotient * divisor.value)};
}

/// The offset of a row, in bytes.
__device__ inline int64_t offset_of(const Rows& rows, int64_t row) {
  int64_t offset = 0;
#pragma unroll 1
  for (int axis = 0; axis < rows.inner_axes; ++axis) {
    const auto [outer, position] = divide(row, rows.inner[axis].extent);
    offset += position * rows.inner[axis].stride;
    row = outer;
  }
  return offset + (row * rows.stride);
}

template <class T>
__device__ T* row_at(const Rows& rows, int64_t row) {
  return reinterpret_cast<T*>(rows.base + offset_of(rows, row));
}

/// Sums over aligned groups of `lanes` lanes, where `lanes` is a power of two. All lanes of a group
/// get the same bits. The whole warp must call.
__device__ inline float lane_sum(float value, unsigned lanes = warp_size) {
#pragma unroll
  for (int bit = warp_size / 2; bit > 0; bit /= 2) {
    if (static_cast<unsigned>(bit) < lanes) value += __shfl_xor_sync(all_lanes, value, bit);
  }
  return value;
}

/// Sums over a group of blockDim.x threads. That must be a power of two up to a warp, or else whole
/// warps that make up the entire block. A kernel may call this only once, since no barrier protects
/// its shared memory from a second use.
__device__ inline float group_sum(float value) {
  value = lane_sum(value, blockDim.x);
  if (blockDim.x <= warp_size) return value;
  auto& warp_sums = block_shared<float[warp_size]>();
  const unsigned lane = lane_number();
  if (lane == 0) warp_sums[threadIdx.x / warp_size] = value;
  __syncthreads();
  return lane_sum(lane < blockDim.x / warp_size ? warp_sums[lane] : 0.0F);
}

}  // namespace tilewright::cuda
