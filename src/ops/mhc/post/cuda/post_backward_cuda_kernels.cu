// The GPU kernels of mhc_post_backward. post_backward.h defines sources and weights.
#include "ops/mhc/post/cuda/post_backward_cuda_kernels.h"

#include "cuda/load_order.cuh"
#include "ops/mhc/post/cuda/post_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

constexpr int max_warps = backward_threads / warp_size;

/// A token's weights are numbered through h_res, if there is one, and then through h_post.
__device__ float* weight_at(const Rows& h_res, const Rows& h_post, const PostBackwardArgs& args,
                            int64_t token, int64_t weight) {
  const int64_t mixing = args.by_weights.value - args.streams;
  return weight < mixing ? row_at<float>(h_res, token) + weight
                         : row_at<float>(h_post, token) + (weight - mixing);
}

/// Sums `dots` over the block in a fixed order, and writes the first `wanted` as the gradients of
/// the weights from `first` on.
template <int count>
__device__ void write_dots(const PostBackwardArgs& args, int64_t token, int64_t split,
                           int64_t first, int wanted, const float (&dots)[count]) {
  auto& warp_sums = block_shared<float[max_warps][count]>();
#pragma unroll
  for (int w = 0; w < count; ++w) {
    const float sum = lane_sum(dots[w]);
    if (lane_number() == 0) warp_sums[threadIdx.x / warp_size][w] = sum;
  }
  __syncthreads();
  for (int w = static_cast<int>(threadIdx.x); w < wanted; w += static_cast<int>(blockDim.x)) {
    float sum = 0;
    for (unsigned warp = 0; warp < blockDim.x / warp_size; ++warp) sum += warp_sums[warp][w];
    if (args.splits == 1) {
      *weight_at(args.out_h_res, args.out_h_post, args, token, first + w) = sum;
    } else {
      args.partials[(((token * args.splits) + split) * args.by_weights.value) + first + w] = sum;
    }
  }
}

/// Holds a pack of every stream in registers, so that each element is read or written once.
template <class P, int n>
__global__ void __launch_bounds__(backward_threads, 1)
    backward_in_registers(const __grid_constant__ PostBackwardArgs args) {
  using T = typename P::Element;
  constexpr int weight_count = (n + 1) * n;
  const Division place = divide(blockIdx.x, args.by_splits);
  const int64_t token = place.quotient;
  const int64_t step = args.splits * blockDim.x * P::size;
  const T* grad = row_at<const T>(args.grad, token);
  const T* x = row_at<const T>(args.x, token);
  const T* h_out = row_at<const T>(args.h_out, token);
  T* out_x = row_at<T>(args.out_x, token);
  T* out_h_out = row_at<T>(args.out_h_out, token);

  // Loading at the end of a round keeps the loads together. If they stand at its start, ptxas sinks
  // half of them below the first arithmetic, and each round waits for memory twice.
  P grad_packs[n];
  P source_packs[n + 1];
  const auto load = [&](int64_t col) {
    if (col >= args.width) return false;
#pragma unroll
    for (int i = 0; i < n; ++i) grad_packs[i] = P::load(grad + (i * args.grad_stride) + col);
#pragma unroll
    for (int j = 0; j < n; ++j) source_packs[j] = P::load(x + (j * args.x_stride) + col);
    source_packs[n] = P::load(h_out + col);
    return true;
  };
  int64_t col = ((place.remainder * blockDim.x) + threadIdx.x) * P::size;
  bool more = load(col);

  // Without `volatile`, the compiler hoists all the weights into registers.
  volatile float* weights = block_shared<float[weight_count]>();
  for (unsigned w = threadIdx.x; w < weight_count; w += blockDim.x) {
    weights[w] = *weight_at(args.h_res, args.h_post, args, token, w);
  }
  __syncthreads();

  float dots[weight_count] = {};
#pragma unroll 1
  for (; more; more = load(col += step)) {
    // With many 16-bit streams ptxas still sinks the last loads. Stopping it takes registers, which
    // are free once only two blocks fit on a multiprocessor.
    if constexpr (n >= 7 && sizeof(T) == 2) {
      const auto hidden_zero = static_cast<uint32_t>(args.tokens >> 63);
      grad_packs[0] = mixed_with(grad_packs[0], zero_once_loaded(source_packs, hidden_zero));
    }
    float grads[n][P::size];
#pragma unroll
    for (int i = 0; i < n; ++i) grad_packs[i].unpack(grads[i]);
#pragma unroll
    for (int j = 0; j <= n; ++j) {
      float values[P::size];
      float sums[P::size] = {};
      source_packs[j].unpack(values);
#pragma unroll
      for (int i = 0; i < n; ++i) {
        const float weight = weights[(j * n) + i];
#pragma unroll
        for (int e = 0; e < P::size; ++e) {
          sums[e] = fmaf(weight, grads[i][e], sums[e]);
          dots[(j * n) + i] = fmaf(values[e], grads[i][e], dots[(j * n) + i]);
        }
      }
      P::store((j < n ? out_x + (j * args.out_x_stride) : out_h_out) + col, sums);
    }
  }
  write_dots(args, token, place.remainder, 0, weight_count, dots);
}

/// Without h_res, the gradient of x is a copy of `grad`, and only h_out has weights. That leaves so
/// little arithmetic that one kernel serves every n that is held.
template <class P>
__global__ void __launch_bounds__(backward_threads, 1)
    backward_identity(const __grid_constant__ PostBackwardArgs args) {
  using T = typename P::Element;
  const auto [token, split] = divide(blockIdx.x, args.by_splits);
  const auto n = static_cast<int>(args.streams);
  const int64_t step = args.splits * blockDim.x * P::size;
  const T* grad = row_at<const T>(args.grad, token);
  const T* h_out = row_at<const T>(args.h_out, token);
  const float* h_post = row_at<const float>(args.h_post, token);
  T* out_x = row_at<T>(args.out_x, token);
  T* out_h_out = row_at<T>(args.out_h_out, token);

  float weights[max_held_streams];
#pragma unroll
  for (int i = 0; i < max_held_streams; ++i) weights[i] = i < n ? h_post[i] : 0.0F;
  float dots[max_held_streams] = {};
#pragma unroll 1
  for (int64_t col = ((split * blockDim.x) + threadIdx.x) * P::size; col < args.width;
       col += step) {
    const P sublayer = P::load(h_out + col);
    P grad_packs[max_held_streams] = {};
#pragma unroll
    for (int i = 0; i < max_held_streams; ++i) {
      if (i < n) grad_packs[i] = P::load(grad + (i * args.grad_stride) + col);
    }
    float values[P::size];
    float sums[P::size] = {};
    sublayer.unpack(values);
#pragma unroll
    for (int i = 0; i < max_held_streams; ++i) {
      if (i >= n) break;
      float grads[P::size];
      grad_packs[i].unpack(grads);
#pragma unroll
      for (int e = 0; e < P::size; ++e) {
        sums[e] = fmaf(weights[i], grads[e], sums[e]);
        dots[i] = fmaf(values[e], grads[e], dots[i]);
      }
      P::store(out_x + (i * args.out_x_stride) + col, grads);
    }
    P::store(out_h_out + col, sums);
  }
  write_dots(args, token, split, 0, n, dots);
}

/// The kernel for any n. A token's blocks are neighbours, so they share `grad` in the L2 cache.
template <class P>
__global__ void __launch_bounds__(backward_threads)
    backward_by_source(const __grid_constant__ PostBackwardArgs args) {
  using T = typename P::Element;
  const auto [unit, j] = divide(blockIdx.x, args.by_sources);
  const auto [token, split] = divide(unit, args.by_splits);
  const int64_t n = args.streams;
  const int64_t begin = ((split * blockDim.x) + threadIdx.x) * P::size;
  const int64_t step = args.splits * blockDim.x * P::size;
  const T* grad = row_at<const T>(args.grad, token);
  T* out = j < n ? row_at<T>(args.out_x, token) + (j * args.out_x_stride)
                 : row_at<T>(args.out_h_out, token);
  float grads[P::size];

  if (j < args.first_weighted) {
#pragma unroll 1
    for (int64_t col = begin; col < args.width; col += step) {
      P::load(grad + (j * args.grad_stride) + col).unpack(grads);
      P::store(out + col, grads);
    }
    return;
  }

  const int64_t first_weight = (j - args.first_weighted) * n;
  const float* weights = weight_at(args.h_res, args.h_post, args, token, first_weight);
#pragma unroll 1
  for (int64_t col = begin; col < args.width; col += step) {
    float sums[P::size] = {};
#pragma unroll 2
    for (int64_t i = 0; i < n; ++i) {
      P::load(grad + (i * args.grad_stride) + col).unpack(grads);
#pragma unroll
      for (int e = 0; e < P::size; ++e) sums[e] = fmaf(weights[i], grads[e], sums[e]);
    }
    P::store(out + col, sums);
  }

  constexpr int group_size = 4;
  const T* source = j < n ? row_at<const T>(args.x, token) + (j * args.x_stride)
                          : row_at<const T>(args.h_out, token);
#pragma unroll 1
  for (int64_t first = 0; first < n; first += group_size) {
    const int members = n - first < group_size ? static_cast<int>(n - first) : group_size;
    float dots[group_size] = {};
#pragma unroll 1
    for (int64_t col = begin; col < args.width; col += step) {
      float values[P::size];
      P::load(source + col).unpack(values);
#pragma unroll
      for (int i = 0; i < group_size; ++i) {  // a short group repeats its last stream
        P::load(grad + ((first + min(i, members - 1)) * args.grad_stride) + col).unpack(grads);
#pragma unroll
        for (int e = 0; e < P::size; ++e) dots[i] = fmaf(values[e], grads[e], dots[i]);
      }
    }
    write_dots(args, token, split, first_weight + first, members, dots);
    __syncthreads();
  }
}

__global__ void __launch_bounds__(backward_threads)
    merge_splits(const __grid_constant__ PostBackwardArgs args) {
  const auto [token, weight] = divide(thread_number(), args.by_weights);
  if (token >= args.tokens) return;
  double sum = 0;
#pragma unroll 4
  for (int64_t split = 0; split < args.splits; ++split) {
    sum += args.partials[(((token * args.splits) + split) * args.by_weights.value) + weight];
  }
  *weight_at(args.out_h_res, args.out_h_post, args, token, weight) = static_cast<float>(sum);
}

template <class P, int n = 1>
Kernel<PostBackwardArgs> held_kernel_for(int64_t streams) {
  if constexpr (n < max_held_streams) {
    if (streams > n) return held_kernel_for<P, n + 1>(streams);
  }
  return entry<backward_in_registers<P, n>>();
}

}  // namespace

Kernel<PostBackwardArgs> held_backward_kernel(DType dtype, int64_t streams, bool identity) {
  return with_float_type(dtype, [&]<class T>() {
    using P = VectorPack<T>;
    return identity ? entry<backward_identity<P>>() : held_kernel_for<P>(streams);
  });
}

Kernel<PostBackwardArgs> source_backward_kernel(DType dtype, Packing packing) {
  return with_pack(dtype, packing, [&]<class P>() { return entry<backward_by_source<P>>(); });
}

Kernel<PostBackwardArgs> merge_splits_kernel() { return entry<merge_splits>(); }

}  // namespace tilewright::mhc::on_cuda
