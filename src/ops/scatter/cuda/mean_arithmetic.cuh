// The last step of a sum or mean on a GPU, which the sorted and the atomic kernels share.
#pragma once

#include "cuda/pack.cuh"
#include "ops/scatter/cuda/mean_cuda_kernels.h"

namespace tilewright::scatter::on_cuda {

/// The batch that a key belongs to. There is either one list or one copy, so only one of `copy` and
/// `key` can tell batches apart.
__device__ inline int64_t batch_of(const Sizes& sizes, int64_t copy, uint32_t key) {
  return sizes.lists == 1 ? copy : key / static_cast<uint32_t>(sizes.segments);
}

/// Writes one pack of one segment's mean.
template <class P, class Sum>
__device__ void write_mean(const MeanOperands& operands, int64_t copy, uint32_t key, int64_t col,
                           const Sum (&sums)[P::size], uint32_t count) {
  const Sizes& sizes = operands.sizes;
  const int64_t batch = batch_of(sizes, copy, key);
  const int64_t segment = sizes.lists == 1 ? key : key - (batch * sizes.segments);
  auto* out = cuda::row_at<typename P::Element>(operands.out, batch) +
              (segment * operands.out_stride) + col;
  float values[P::size] = {};
  if (operands.include_out) P::load(out).unpack(values);
  const uint32_t rows = operands.divide ? max(count, 1U) : 1;
  const auto divisor = static_cast<float>(rows);
#pragma unroll
  for (int e = 0; e < P::size; ++e) {
    const auto total = static_cast<float>(sums[e] + values[e]);
    values[e] = isfinite(total) ? total / divisor
                                : static_cast<float>((double{sums[e]} + values[e]) / rows);
  }
  P::store(out, values);
}

}  // namespace tilewright::scatter::on_cuda
