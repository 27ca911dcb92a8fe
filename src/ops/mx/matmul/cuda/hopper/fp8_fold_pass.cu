// The pass before the FP8 route.
#include "ops/mx/matmul/cuda/hopper/fp8_fold_decoder.cuh"

namespace tilewright::mx::gpu {
namespace {

using namespace cuda;

/// By a whole warp. NaN (255) wins, and so reaches the result.
__device__ uint32_t largest_scale(const uint8_t* scales, int count) {
  uint32_t largest = 0;
#pragma unroll 8
  for (int i = lane_number(); i < count; i += warp_size)
    largest = max(largest, uint32_t{scales[i]});
  return __reduce_max_sync(all_lanes, largest);
}

/// Four e4m3 values times 2^-drop.
__device__ uint32_t fold_word(uint32_t word, uint32_t drop) {
  const float factor = power_of_two(-static_cast<int>(min(drop, 24U)));
  const uint32_t factors = to_half_pair(factor, factor);
  return scale_e4m3_pair(static_cast<uint16_t>(word), factors) |
         (scale_e4m3_pair(static_cast<uint16_t>(word >> 16), factors) << 16);
}

/// The first n warps find each weight row's largest scale. Each further warp folds a stretch of one
/// token; word t of its 16-byte unit u is word u of block t of the chunk.
__global__ void __launch_bounds__(pack_threads) fold(const __grid_constant__ FoldArgs args) {
  const WeightRows& weights = args.weights;
  const auto blocks = static_cast<int>(weights.k / block_size);
  const int64_t warp = thread_number() / warp_size;
  const int lane = lane_number();
  allow_next_kernel();
  wait_for_previous_kernel();
  if (warp < weights.n) {
    const uint32_t largest =
        largest_scale(weights.scale.first + (warp * weights.scale.stride), blocks);
    if (lane == 0) args.row_scales.of_weights[warp] = largest;
    return;
  }

  const int stretches = (args.chunks + fold_chunks - 1) / fold_chunks;
  const auto job = static_cast<int>(warp - weights.n);
  const int token = job / stretches;
  const int stretch = job % stretches;
  if (token >= args.tokens) return;
  const uint8_t* scales = args.scale.first + (token * args.scale.stride);
  const auto* elements =
      reinterpret_cast<const uint32_t*>(args.data.first + (token * args.data.stride));

  constexpr int units = fold_chunks / 4;
  const int unit = lane % 8;
  const auto chunk_of = [&](int i) { return (stretch * fold_chunks) + (4 * i) + (lane / 8); };
  uint32_t words[units][4];
  uint32_t scale[units][4];
#pragma unroll
  for (int i = 0; i < units; ++i) {
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int block = (4 * chunk_of(i)) + t;
      words[i][t] = block < blocks ? elements[(block * 8) + unit] : 0;
      scale[i][t] = block < blocks ? scales[block] : 0;
    }
  }
  const uint32_t largest = largest_scale(scales, blocks);
  if (stretch == 0 && lane == 0) args.row_scales.of_tokens[token] = scale_value(largest);
#pragma unroll
  for (int i = 0; i < units; ++i) {
    if (chunk_of(i) >= args.chunks) break;
    const auto word = [&](int t) { return fold_word(words[i][t], largest - scale[i][t]); };
    const int64_t at = (((int64_t{chunk_of(i)} * args.tokens) + token) * 8) + unit;
    store_vector(static_cast<uint4*>(args.panels) + at, uint4{word(0), word(1), word(2), word(3)});
  }
}

}  // namespace

Kernel<FoldArgs> fold_kernel() { return entry<fold>(); }

}  // namespace tilewright::mx::gpu
