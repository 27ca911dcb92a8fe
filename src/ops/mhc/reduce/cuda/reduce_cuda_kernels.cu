// The GPU kernels of mhc_reduce and its backward pass, and the one that adds up partial sums.
#include "ops/mhc/reduce/cuda/reduce_cuda_kernels.h"

#include "ops/mhc/reduce/cuda/reduce_arithmetic.cuh"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

template <class C>
__global__ void __launch_bounds__(reduce_threads, 1)
    reduce(const __grid_constant__ ReduceArgs args) {
  const auto [token, pack] = divide(thread_number(), args.packs);
  if (token >= args.tokens) return;
  reduce_columns<C>(args, token, pack * C::size, row_at<const float>(args.h_pre, token));
}

/// With up to `stream_batch` streams, each element is read or written once. Each further batch
/// reads `grad` again, from the cache.
template <class C>
__global__ void __launch_bounds__(backward_threads, 1)
    reduce_backward(const __grid_constant__ ReduceBackwardArgs args) {
  using T = typename C::Element;
  auto& warp_sums = block_shared<float[backward_threads / warp_size][stream_batch]>();
  const auto [token, split] = divide(blockIdx.x, args.by_splits);
  const int64_t begin = ((split * blockDim.x) + threadIdx.x) * C::size;
  const int64_t step = args.by_splits.value * blockDim.x * C::size;
  const bool writes_x = args.out_x.tokens.base != nullptr;
  const T* grad = row_at<const T>(args.grad, token);

#pragma unroll 1
  for (int64_t first = 0; first < args.streams; first += stream_batch) {
    const auto members = static_cast<int>(min(args.streams - first, int64_t{stream_batch}));
    const T* x = stream_at<const T>(args.x, token, first);
    T* out_x = stream_at<T>(args.out_x, token, first);
    const float* h_pre = row_at<const float>(args.h_pre, token);
    float weights[stream_batch];
#pragma unroll
    for (int k = 0; k < stream_batch; ++k) {
      weights[k] = writes_x && k < members ? h_pre[first + k] : 0.0F;
    }

    float dots[stream_batch] = {};
#pragma unroll 1
    for (int64_t col = begin; col < args.width; col += step) {
      const int remaining = C::remaining_at(col, args.width);
      const auto grad_pack = C::load(grad + col, remaining);
      typename C::Pack packs[stream_batch];
#pragma unroll
      for (int k = 0; k < stream_batch; ++k) {
        packs[k] = C::load(x + (k * args.x.stride) + col, k < members ? remaining : 0);
      }
      float grads[C::size];
      grad_pack.unpack(grads);
#pragma unroll
      for (int k = 0; k < stream_batch; ++k) {
        float values[C::size];
        packs[k].unpack(values);
#pragma unroll
        for (int e = 0; e < C::size; ++e) {
          dots[k] = fmaf(values[e], grads[e], dots[k]);
          values[e] = weights[k] * grads[e];
        }
        if (writes_x && k < members) {
          C::store(out_x + (k * args.out_x.stride) + col, remaining, values);
        }
      }
    }

#pragma unroll
    for (int k = 0; k < stream_batch; ++k) {
      const float sum = lane_sum(dots[k]);
      if (lane_number() == 0) warp_sums[threadIdx.x / warp_size][k] = sum;
    }
    __syncthreads();
    if (const auto k = static_cast<int>(threadIdx.x); k < members) {
      float sum = 0;
#pragma unroll 1
      for (unsigned warp = 0; warp < blockDim.x / warp_size; ++warp) sum += warp_sums[warp][k];
      split_row(args.out_h_pre, split, token)[first + k] = sum;
    }
    __syncthreads();
  }
}

__global__ void add_splits(const __grid_constant__ SplitSums sums) {
  const auto [row, col] = divide(thread_number(), sums.cols);
  if (row >= sums.rows) return;
  double sum = 0;
#pragma unroll 4
  for (int64_t split = 0; split < sums.splits; ++split) {
    sum += sums.partials[(split * sums.rows * sums.cols.value) + thread_number()];
  }
  row_at<float>(sums.out, row)[col] = static_cast<float>(sum);
}

}  // namespace

Kernel<ReduceArgs> reduce_kernel(DType dtype, bool vectors) {
  return with_clipped_vector(dtype, vectors, [&]<class C>() { return entry<reduce<C>>(); });
}

Kernel<ReduceBackwardArgs> reduce_backward_kernel(DType dtype, bool vectors) {
  return with_clipped_vector(dtype, vectors,
                             [&]<class C>() { return entry<reduce_backward<C>>(); });
}

Kernel<SplitSums> add_splits_kernel() { return entry<add_splits>(); }

}  // namespace tilewright::mhc::on_cuda
