// Splits a float32 for tensor cores into two *parts*, a high and a low bfloat16, whose sum keeps 16
// of its significant bits.
#pragma once

#include "cuda/ptx.cuh"

namespace tilewright::mhc::on_cuda {

/// The parts of two values. One word holds both high parts, and the other both low parts.
struct PairParts {
  uint32_t high;
  uint32_t low;
};

__device__ inline PairParts parts_of_pair(float first, float second) {
  const uint32_t high = cuda::to_bfloat16_pair(first, second);
  return {high, cuda::to_bfloat16_pair(first - __uint_as_float(high << 16),
                                       second - __uint_as_float(high & 0xffff0000U))};
}

/// Both parts of one value, in one word.
__device__ inline uint32_t parts_of(float value) {
  return cuda::to_bfloat16_pair(value - __uint_as_float(cuda::to_bfloat16_pair(0, value)), value);
}

/// d[16 x 8] += a[16 x 8] * b[8 x 8], where each word is `parts_of` a value. The first mma
/// multiplies high by high and low by low, and the second multiplies high by low.
__device__ inline void mma_parts(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  constexpr uint32_t swap_halves = 0x1032;
  cuda::mma_bfloat16(d, a, b0, b1);
  cuda::mma_bfloat16(d, a, cuda::permute(b0, 0, swap_halves), cuda::permute(b1, 0, swap_halves));
}

}  // namespace tilewright::mhc::on_cuda
