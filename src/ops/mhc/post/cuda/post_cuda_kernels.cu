// The GPU kernels of mhc_post. A thread takes one pack of columns across all of a token's streams.
#include "ops/mhc/post/cuda/post_cuda_kernels.h"

#include "ops/mhc/post/cuda/post_arithmetic.cuh"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

/// Without the second launch bound, ptxas sinks some loads below the
/// arithmetic to save registers, and the thread waits for memory twice.
template <class P, int n>
__global__ void __launch_bounds__(post_threads, 1)
    post_in_registers(const __grid_constant__ PostArgs args) {
  const auto [token, pack] = divide(thread_number(), args.packs);
  if (token >= args.tokens) return;
  post_columns<P, n>(args, token, pack * P::size);
}

/// The kernel for any n. It reads the streams again, from the cache, for each stream that it
/// writes.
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

/// The kernel without h_res. We do not multiply by an identity matrix, because its zeros would
/// spread a NaN to the other streams.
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

}  // namespace tilewright::mhc::on_cuda
