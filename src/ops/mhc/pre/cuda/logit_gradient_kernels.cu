// The GPU kernels for the part of mhc_pre_backward that does not touch the streams: the gradients
// of the logits, and from those the gradients of the bias and the scales.
#include "ops/mhc/pre/cuda/mixing_logits.cuh"
#include "ops/mhc/pre/cuda/pre_backward_cuda_kernels.h"
#include "ops/mhc/sinkhorn/cuda/warp_sinkhorn.cuh"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

__device__ float element_or_zero(const Rows& rows, int64_t token, int index) {
  return rows.base != nullptr ? row_at<const float>(rows, token)[index] : 0.0F;
}

/// A lane takes two entries of h_res, and one of h_pre or h_post.
__global__ void __launch_bounds__(warp_size)
    logit_gradients(const __grid_constant__ LogitGradientArgs args) {
  const Mixing& mixing = args.mixing;
  const TokenRecords& records = args.records;
  const int n = mixing.streams;
  const SinkhornLane lane(n, mixing.options);
  const int64_t token = min(lane.matrix(), records.tokens - 1);  // spare lanes must still shuffle
  const bool writes = lane.matrix() == token;
  const float* m = row_at<const float>(args.projection, token);
  const float factor = m[mixing.mixes];

  float scale_terms[3] = {};
  float dm_dot_m = 0;
  const auto put = [&](int mix, float gradient, float& scale_term) {
    const float dm = scale_of(mixing, mix) * gradient;
    scale_term = fmaf(gradient, m[mix], scale_term);
    dm_dot_m = fmaf(dm, m[mix], dm_dot_m);
    if (!writes) return;
    records.scaled_dm(mix)[token] = factor * dm;
    records.terms(mix)[token] = gradient;
  };

  if (const int gate = lane.place(); gate < min(2 * n, mixing.mixes)) {
    const float logit = logit_of(mixing, m, gate);
    const float slope = sigmoid(logit) * sigmoid(-logit);
    if (gate < n) {
      const float grad =
          element_or_zero(args.grad_h_pre, token, gate) + element_or_zero(args.dots, token, gate);
      put(gate, slope * grad, scale_terms[0]);
      if (writes) records.h_pre(gate)[token] = h_pre_of(mixing, m, gate);
    } else {
      put(gate, 2 * slope * element_or_zero(args.grad_h_post, token, gate - n), scale_terms[1]);
    }
  }
  if (mixing.mixes > n) {
    const float2 gradients = lane.backward(
        lane.gather([&](int entry) { return element_or_zero(args.grad_h_res, token, entry); }),
        lane.gather([&](int entry) { return logit_of(mixing, m, (2 * n) + entry); }));
    lane.scatter(gradients, [&](int entry, float gradient) {
      put((2 * n) + entry, gradient, scale_terms[2]);
    });
  }

  const bool leads = writes && lane.place() == 0;
#pragma unroll
  for (int scale = 0; scale < 3; ++scale) {
    const float term = lane_sum(scale_terms[scale], lane.lanes());
    if (leads) records.terms(mixing.mixes + scale)[token] = term;
  }
  const float mean = lane_sum(dm_dot_m, lane.lanes()) * args.per_element;
  if (!leads) return;
  records.factor()[token] = factor;
  records.pull()[token] = factor * mean;
}

__global__ void __launch_bounds__(token_sum_threads)
    sum_over_tokens(const __grid_constant__ TokenSumArgs args) {
  const TokenRecords& records = args.records;
  const auto row = static_cast<int>(blockIdx.x);
  double sum = 0;
#pragma unroll 8
  for (int64_t token = threadIdx.x; token < records.tokens; token += token_sum_threads) {
    sum += records.terms(row)[token];
  }
#pragma unroll
  for (int bit = warp_size / 2; bit > 0; bit /= 2) sum += __shfl_xor_sync(all_lanes, sum, bit);
  auto& warp_sums = block_shared<double[token_sum_threads / warp_size]>();
  if (lane_number() == 0) warp_sums[threadIdx.x / warp_size] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < token_sum_threads / warp_size; ++warp) sum += warp_sums[warp];
  (row < records.mixes ? args.out_bias[row] : args.out_scale[row - records.mixes]) =
      static_cast<float>(sum);
}

}  // namespace

Kernel<LogitGradientArgs> logit_gradient_kernel() { return entry<logit_gradients>(); }
Kernel<TokenSumArgs> token_sum_kernel() { return entry<sum_over_tokens>(); }

}  // namespace tilewright::mhc::on_cuda
