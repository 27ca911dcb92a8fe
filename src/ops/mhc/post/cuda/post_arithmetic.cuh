// The arithmetic of mhc_post, which mhc_post_pre must match bit for bit.
#pragma once

#include "cuda/pack.cuh"
#include "ops/mhc/post/cuda/post_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {

/// One thread's columns of one token.
template <class P>
struct Columns {
  using T = typename P::Element;

  __device__ Columns(const PostArgs& args, int64_t token, int64_t col)
      : x(cuda::row_at<const T>(args.x, token) + col),
        h_res(cuda::row_at<const float>(args.h_res, token)),
        h_out(cuda::row_at<const T>(args.h_out, token) + col),
        h_post(cuda::row_at<const float>(args.h_post, token)),
        out(cuda::row_at<T>(args.out, token) + col) {}

  const T* x;
  const float* h_res;
  const T* h_out;
  const float* h_post;
  T* out;
};

template <int size>
__device__ void multiply(float (&sums)[size], float weight, const float (&values)[size]) {
#pragma unroll
  for (int e = 0; e < size; ++e) sums[e] = weight * values[e];
}

template <int size>
__device__ void multiply_add(float (&sums)[size], float weight, const float (&values)[size]) {
#pragma unroll
  for (int e = 0; e < size; ++e) sums[e] = fmaf(weight, values[e], sums[e]);
}

/// Computes one pack of all n streams. Each element is read or written once, and all reads come
/// before the writes, so `out` may be `x`.
template <class P, int n>
__device__ void post_columns(const PostArgs& args, int64_t token, int64_t col) {
  const Columns<P> own(args, token, col);

  const P sublayer = P::load(own.h_out);
  P streams[n];
#pragma unroll
  for (int j = 0; j < n; ++j) streams[j] = P::load(own.x + (j * args.x_stride));

  float values[P::size];
  float sums[n][P::size];
  sublayer.unpack(values);
#pragma unroll
  for (int i = 0; i < n; ++i) multiply(sums[i], __ldg(own.h_post + i), values);
#pragma unroll
  for (int j = 0; j < n; ++j) {
    streams[j].unpack(values);
#pragma unroll
    for (int i = 0; i < n; ++i) multiply_add(sums[i], __ldg(own.h_res + (j * n) + i), values);
  }
#pragma unroll
  for (int i = 0; i < n; ++i) P::store(own.out + (i * args.out_stride), sums[i]);
}

}  // namespace tilewright::mhc::on_cuda
