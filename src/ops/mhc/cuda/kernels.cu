#include "ops/mhc/cuda/kernels.h"

#include "cuda/pack.cuh"

namespace tilewright::mhc {
namespace {

using namespace cuda;

/// One thread's columns of one token.
template <class P>
struct Columns {
  using T = typename P::Element;

  __device__ Columns(const PostArgs& args, int64_t token, int64_t col)
      : x(row_at<const T>(args.x, token) + col),
        h_res(row_at<const float>(args.h_res, token)),
        h_out(row_at<const T>(args.h_out, token) + col),
        h_post(row_at<const float>(args.h_post, token)),
        out(row_at<T>(args.out, token) + col) {}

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

/// Each element moves once. Without the second launch bound, ptxas sinks some loads below the
/// arithmetic to save registers, and the thread waits for memory twice.
template <class P, int n>
__global__ void __launch_bounds__(post_threads, 1)
    post_in_registers(const __grid_constant__ PostArgs args) {
  const auto [token, pack] = divide(thread_number(), args.packs);
  if (token >= args.tokens) return;
  const Columns<P> own(args, token, pack * P::size);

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

/// For any n: the streams come from the cache again for each result.
template <class P>
__global__ void __launch_bounds__(post_threads)
    post_from_cache(const __grid_constant__ PostArgs args) {
  const auto [token, pack] = divide(thread_number(), args.packs);
  if (token >= args.tokens) return;
  const Columns<P> own(args, token, pack * P::size);
  const int64_t n = args.streams;

  float sublayer[P::size];
  P::load(own.h_out).unpack(sublayer);
#pragma unroll 1
  for (int64_t i = 0; i < n; ++i) {
    float sums[P::size];
    multiply(sums, own.h_post[i], sublayer);
#pragma unroll 2
    for (int64_t j = 0; j < n; ++j) {
      float values[P::size];
      P::load(own.x + (j * args.x_stride)).unpack(values);
      multiply_add(sums, own.h_res[(j * n) + i], values);
    }
    P::store(own.out + (i * args.out_stride), sums);
  }
}

/// Not a matrix of zeros and ones, which would spread a NaN over the streams.
template <class P>
__global__ void __launch_bounds__(post_threads, 1)
    post_identity(const __grid_constant__ PostArgs args) {
  const auto [token, pack] = divide(thread_number(), args.packs);
  if (token >= args.tokens) return;
  const Columns<P> own(args, token, pack * P::size);
  const P sublayer = P::load(own.h_out);

  constexpr int batch = 4;
#pragma unroll 1
  for (int64_t first = 0; first < args.streams; first += batch) {
    P streams[batch] = {};
    float weights[batch] = {};
#pragma unroll
    for (int k = 0; k < batch; ++k) {
      if (first + k >= args.streams) break;
      streams[k] = P::load(own.x + ((first + k) * args.x_stride));
      weights[k] = __ldg(own.h_post + first + k);
    }
#pragma unroll
    for (int k = 0; k < batch; ++k) {
      if (first + k >= args.streams) break;
      float values[P::size];
      float sums[P::size];
      sublayer.unpack(values);
      multiply(sums, weights[k], values);
      streams[k].unpack(values);
      multiply_add(sums, 1.0F, values);
      P::store(own.out + ((first + k) * args.out_stride), sums);
    }
  }
}

template <class P, int n = 1>
Kernel<PostArgs> post_kernel_for(int64_t streams) {
  if constexpr (n > max_held_streams) {
    return entry<post_from_cache<P>>();
  } else {
    return streams == n ? entry<post_in_registers<P, n>>() : post_kernel_for<P, n + 1>(streams);
  }
}

}  // namespace

Kernel<PostArgs> post_kernel(DType dtype, bool vectors, int64_t streams) {
  return with_pack(dtype, vectors, [&]<class P>() { return post_kernel_for<P>(streams); });
}

Kernel<PostArgs> identity_kernel(DType dtype, bool vectors) {
  return with_pack(dtype, vectors, [&]<class P>() { return entry<post_identity<P>>(); });
}

}  // namespace tilewright::mhc
