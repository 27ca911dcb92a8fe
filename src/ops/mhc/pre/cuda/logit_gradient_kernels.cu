// The GPU kernels for the small part of mhc_pre_backward: the gradients of the logits, and from
// those the gradients of the bias and the scales.
//
// The gradient of h_pre grows and shrinks with x, and can leave float32's range even though the
// normalisation takes that out of the gradient of x. So it stays in float64 until then.
#include "ops/mhc/cuda/stream_packs.cuh"
#include "ops/mhc/pre/cuda/mixing_logits.cuh"
#include "ops/mhc/pre/cuda/pre_backward_cuda_kernels.h"
#include "ops/mhc/pre/dot_range.h"
#include "ops/mhc/sinkhorn/cuda/warp_sinkhorn.cuh"

namespace tilewright::mhc::on_cuda {
namespace {

using namespace cuda;

__device__ float element_or_zero(const Rows& rows, int64_t token, int index) {
  return rows.base != nullptr ? row_at<const float>(rows, token)[index] : 0.0F;
}

/// `lane_sum` for doubles.
__device__ double wide_lane_sum(double value, unsigned lanes = warp_size) {
#pragma unroll
  for (int bit = warp_size / 2; bit > 0; bit /= 2) {
    if (static_cast<unsigned>(bit) < lanes) value += __shfl_xor_sync(all_lanes, value, bit);
  }
  return value;
}

template <class T>
__device__ double wide_dot(const LogitGradientArgs& args, int64_t token, int stream) {
  const T* x = stream_at<const T>(args.x, token, stream);
  const T* grad = row_at<const T>(args.grad_h_in, token);
  double dot = 0;
#pragma unroll 8
  for (int64_t col = 0; col < args.width; ++col) dot += double{widen(x[col])} * widen(grad[col]);
  return dot;
}

/// The dot product of a stream with grad.h_in. If float32 could not hold it, this lane repeats it
/// alone, which is slow and rare. Products of float16 values always fit.
__device__ double dot_with_grad(const LogitGradientArgs& args, int64_t token, int stream,
                                float factor) {
  if (args.dots.base == nullptr) return 0;
  const float dot = row_at<const float>(args.dots, token)[stream];
  if (args.dtype == DType::float16 || !needs_float64(dot, factor)) return dot;
  return args.dtype == DType::float32 ? wide_dot<float>(args, token, stream)
                                      : wide_dot<BFloat16>(args, token, stream);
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
  const double factor_in_units = factor / unit_for(factor);

  double scale_terms[3] = {};
  double dm_dot_m = 0;
  const auto put = [&](int mix, double gradient, double& scale_term) {
    const double dm = scale_of(mixing, mix) * gradient;
    scale_term += gradient * m[mix];
    dm_dot_m += dm * m[mix];
    if (!writes) return;
    records.scaled_dm(mix)[token] = static_cast<float>(factor_in_units * dm);
    records.terms(mix)[token] = gradient;
  };

  if (const int gate = lane.place(); gate < min(2 * n, mixing.mixes)) {
    const float logit = logit_of(mixing, m, gate);
    const float slope = sigmoid(logit) * sigmoid(-logit);
    if (gate < n) {
      const double grad =
          element_or_zero(args.grad_h_pre, token, gate) + dot_with_grad(args, token, gate, factor);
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
    const double term = wide_lane_sum(scale_terms[scale], lane.lanes());
    if (leads) records.terms(mixing.mixes + scale)[token] = term;
  }
  const double mean = wide_lane_sum(dm_dot_m, lane.lanes()) * args.per_element;
  if (!leads) return;
  records.factor()[token] = factor;
  records.pull()[token] = static_cast<float>(factor_in_units * mean);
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
  sum = wide_lane_sum(sum);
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
