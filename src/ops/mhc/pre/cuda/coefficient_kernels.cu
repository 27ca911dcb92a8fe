// The GPU kernel that turns the projection's partial sums into a token's coefficients. With few
// tokens it also computes h_in.
#include "ops/mhc/pre/cuda/mixing_logits.cuh"
#include "ops/mhc/pre/cuda/pre_cuda_kernels.h"
#include "ops/mhc/reduce/cuda/reduce_arithmetic.cuh"
#include "ops/mhc/sinkhorn/cuda/warp_sinkhorn.cuh"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

/// A block's shared memory. A row holds the R mixes, followed by the sum of squares or, in
/// `projection`, by the normalising factor.
struct TokenSums {
  static constexpr int row = (max_tiles * tile_mixes) + 1;

  double of_warps[max_coefficient_threads / warp_size][row];
  double of_block[row];
  float projection[row];
  float h_pre[tile_mixes];
};

/// Sums `term(i, mix)` over `count` values of i, in a fixed order, into `sums.of_block`. It does so
/// for each mix up to and including `mixes`.
template <class Index, class Term>
__device__ void sum_over_block(TokenSums& sums, int mixes, Index count, Term term) {
  const auto warp = static_cast<int>(threadIdx.x / warp_size);
  const auto warps = static_cast<int>(blockDim.x / warp_size);
#pragma unroll 1
  for (int mix = lane_number(); mix <= mixes; mix += warp_size) {
    // We batch by hand, because an unrolled loop would need a division to find its length.
    constexpr int batch = 8;
    double sum = 0;
#pragma unroll 1
    for (Index first = warp; first < count; first += batch * warps) {
      decltype(term(0, 0)) terms[batch];
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        const Index i = first + (k * warps);
        terms[k] = i < count ? term(i, mix) : 0;
      }
#pragma unroll
      for (int k = 0; k < batch; ++k) sum += terms[k];
    }
    sums.of_warps[warp][mix] = sum;
  }
  __syncthreads();
#pragma unroll 1
  for (int mix = static_cast<int>(threadIdx.x); mix <= mixes; mix += static_cast<int>(blockDim.x)) {
    double sum = 0;
#pragma unroll 1
    for (int other = 0; other < warps; ++other) sum += sums.of_warps[other][mix];
    sums.of_block[mix] = sum;
  }
  __syncthreads();
}

/// Adds up the splits, and leaves m and the factor that normalised it in `sums.projection`.
template <class T>
__device__ void normalise(const CoefficientArgs& args, int64_t token, TokenSums& sums) {
  const int mixes = args.mixing.mixes;
  const int64_t flat = args.reduce.streams * args.reduce.width;
  const auto squared_norm = [&] {
    return (sums.of_block[mixes] * args.per_element) + args.mixing.options.norm_eps;
  };
  const float* partials = args.partials + (token * args.splits * (mixes + 1));
  sum_over_block(sums, mixes, args.splits,
                 [&](int split, int mix) { return partials[(split * (mixes + 1)) + mix]; });

  // If float32 overflowed, or lost squares that matter to underflow, we project the token again in
  // float64. A token that holds a NaN is exempt, since it would gain nothing.
  bool in_range = squared_norm() >= 0x1p-100;
#pragma unroll 1
  for (int mix = lane_number(); mix <= mixes; mix += warp_size) {
    in_range = in_range && isfinite(sums.of_block[mix]);
  }
  if (!__all_sync(all_lanes, in_range || isnan(squared_norm()))) {
    const T* x = stream_at<const T>(args.reduce.x, token);
    sum_over_block(sums, mixes, flat, [&](int64_t k, int mix) {
      const auto [stream, col] = divide(k, args.by_width);
      const double value = widen(x[(stream * args.reduce.x.stride) + col]);
      return value * (mix < mixes ? args.weight.data[(mix * args.weight.stride) + k] : value);
    });
  }

#pragma unroll 1
  for (int mix = static_cast<int>(threadIdx.x); mix <= mixes; mix += static_cast<int>(blockDim.x)) {
    const double factor = 1 / sqrt(squared_norm());
    const double m = flat > 0 ? sums.of_block[mix] * factor : 0;
    sums.projection[mix] = static_cast<float>(mix < mixes ? m : factor);
  }
  __syncthreads();
}

/// Writes the results that are wanted, apart from h_in. Exactly one whole warp must call.
__device__ void write_coefficients(const CoefficientArgs& args, int64_t token, const float* m) {
  const Mixing& mixing = args.mixing;
  const int n = mixing.streams;
  const int lane = lane_number();
  if (args.projection.base != nullptr) {
    float* projection = row_at<float>(args.projection, token);
#pragma unroll 1
    for (int mix = lane; mix <= mixing.mixes; mix += warp_size) projection[mix] = m[mix];
  }
  if (args.reduce.h_pre.base != nullptr && lane < n) {
    row_at<float>(args.reduce.h_pre, token)[lane] = h_pre_of(mixing, m, lane);
  }
  if (args.h_post.base != nullptr && lane < n) {
    row_at<float>(args.h_post, token)[lane] = 2 * sigmoid(logit_of(mixing, m, n + lane));
  }
  if (args.h_res.base == nullptr) return;
  const SinkhornLane sinkhorn(n, mixing.options);
  const float2 result = sinkhorn.forward(
      sinkhorn.gather([&](int entry) { return logit_of(mixing, m, (2 * n) + entry); }));
  if (lane >= sinkhorn.lanes()) return;
  float* h_res = row_at<float>(args.h_res, token);
  sinkhorn.scatter(result, [&](int entry, float value) { h_res[entry] = value; });
}

template <class T>
__global__ void __launch_bounds__(max_coefficient_threads, 4)
    coefficients(const __grid_constant__ CoefficientArgs args) {
  using C = ClippedVector<T, true>;
  auto& sums = block_shared<TokenSums>();
  const auto [token, block] = divide(blockIdx.x, args.token_blocks);
  normalise<T>(args, token, sums);
  if (block == 0) {
    if (threadIdx.x < warp_size) write_coefficients(args, token, sums.projection);
    return;
  }

  if (const auto stream = static_cast<int>(threadIdx.x); stream < args.mixing.streams) {
    sums.h_pre[stream] = h_pre_of(args.mixing, sums.projection, stream);
  }
  __syncthreads();
  const int64_t step = (args.token_blocks.value - 1) * blockDim.x * C::size;
#pragma unroll 1
  for (int64_t col = (((block - 1) * blockDim.x) + threadIdx.x) * C::size; col < args.reduce.width;
       col += step) {
    reduce_columns<C>(args.reduce, token, col, sums.h_pre);
  }
}

}  // namespace

Kernel<CoefficientArgs> coefficient_kernel(DType dtype) {
  return with_float_type(dtype, [&]<class T>() { return entry<coefficients<T>>(); });
}

}  // namespace tilewright::mhc::on_cuda
