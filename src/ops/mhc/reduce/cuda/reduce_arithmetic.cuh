// The arithmetic of mhc_reduce, which mhc_pre must match bit for bit, and the place where a split
// leaves its partial sums.
#pragma once

#include "ops/mhc/cuda/stream_packs.cuh"
#include "ops/mhc/reduce/cuda/reduce_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {

/// The number of streams whose loads are in flight together.
inline constexpr int stream_batch = 4;

/// Writes one pack of the result, given the token's `h_pre`.
template <class C>
__device__ void reduce_columns(const ReduceArgs& args, int64_t token, int64_t col,
                               const float* h_pre) {
  using T = typename C::Element;
  const T* x = stream_at<const T>(args.x, token) + col;
  const int remaining = C::remaining_at(col, args.width);
  float sums[C::size] = {};
#pragma unroll 1
  for (int64_t first = 0; first < args.streams; first += stream_batch) {
    typename C::Pack packs[stream_batch];
    float weights[stream_batch];
#pragma unroll
    for (int k = 0; k < stream_batch; ++k) {
      const bool exists = first + k < args.streams;
      packs[k] = C::load(x + ((first + k) * args.x.stride), exists ? remaining : 0);
      weights[k] = exists ? h_pre[first + k] : 0.0F;
    }
#pragma unroll
    for (int k = 0; k < stream_batch; ++k) {
      float values[C::size];
      packs[k].unpack(values);
#pragma unroll
      for (int e = 0; e < C::size; ++e) sums[e] = fmaf(weights[k], values[e], sums[e]);
    }
  }
  C::store(cuda::row_at<T>(args.out, token) + col, remaining, sums);
}

/// Where a split writes its part of a row.
__device__ inline float* split_row(const SplitSums& sums, int64_t split, int64_t row) {
  return sums.splits == 1 ? cuda::row_at<float>(sums.out, row)
                          : sums.partials + (((split * sums.rows) + row) * sums.cols.value);
}

}  // namespace tilewright::mhc::on_cuda
