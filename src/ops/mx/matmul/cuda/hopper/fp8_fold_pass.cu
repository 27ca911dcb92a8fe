// The pass before the FP8 route. It finds the largest scale of each row of weights and of each
// token, and packs the activations as e4m3 relative to their token's largest scale. It also decides
// whether the operands *fit* the route: every weight must keep its value, and no activation may
// move by more than 2^-8 of the largest in its block.
#include "ops/mx/matmul/cuda/hopper/fp8_fold_decoder.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

/// The NaN scale, 255, counts as the largest, and so reaches the result. The whole warp must call.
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

// The epilogue multiplies the largest scale of a row of weights by that of a token. Within these
// bounds, the product neither overflows nor underflows. A row of zeros may lie below them. A row
// with a NaN scale always fits, since all its results are NaN.
constexpr uint32_t least_row_scale = scale_bias - 63;
constexpr uint32_t greatest_row_scale = scale_bias + 63;

/// Records a row's largest scale, and returns whether this lane's blocks fit. The whole warp must
/// call.
__device__ bool scan_weights(const FoldArgs& args, int64_t row) {
  const WeightRows& weights = args.weights;
  const auto blocks = static_cast<int>(weights.k / run_size);
  const uint8_t* scales = weights.scale.first + (row * weights.scale.stride);
  const auto* data =
      reinterpret_cast<const uint4*>(weights.data.first + (row * weights.data.stride));
  const uint32_t largest = largest_scale(scales, blocks);
  if (lane_number() == 0) args.fold_scales.of_weights[row] = largest;
  if (largest > greatest_row_scale) return largest == nan_scale;

  // A block that FP8 cannot hold must be all zeros, as those of pruned and padded rows are.
  uint32_t other_codes = 0;
#pragma unroll 4
  for (int i = lane_number(); i < blocks; i += warp_size) {
    if (largest >= least_row_scale && largest - scales[i] <= hopper::fold_depth) continue;
    const uint4 codes = data[i];
    other_codes |= codes.x | codes.y | codes.z | codes.w;
  }
  return (other_codes & 0x77777777) == 0;
}

/// Whether any of four e4m3 values has a magnitude of at least 1/4. Folding rounds only subnormals,
/// by at most 2^-10, which is 2^-8 of 1/4.
__device__ bool has_a_quarter(uint32_t word) {
  constexpr uint32_t quarter = (Element<folded_activations>::bias - 2)
                               << Element<folded_activations>::mantissa_bits;
  return (((word & 0x7F7F7F7F) + ((0x80 - quarter) * 0x01010101)) & 0x80808080) != 0;
}

/// Folds `fold_chunks` chunks of one token, and returns whether this lane's blocks fit. The whole
/// warp must call. In a packed chunk, word t of 16-byte unit u is word u of block t, so eight lanes
/// share each block.
__device__ bool fold_stretch(const FoldArgs& args, int token, int stretch) {
  const auto blocks = static_cast<int>(args.weights.k / run_size);
  const int lane = lane_number();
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
  if (stretch == 0 && lane == 0) args.fold_scales.of_tokens[token] = scale_value(largest);

  // Each of these masks has a bit for each block.
  uint32_t nonzero = 0;
  uint32_t lowered = 0;
  uint32_t stays_large = 0;
#pragma unroll
  for (int i = 0; i < units; ++i) {
    if (chunk_of(i) >= args.chunks) break;
    uint32_t folded[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const uint32_t drop = largest - scale[i][t];
      const uint32_t bit = 1U << ((4 * i) + t);
      folded[t] = fold_word(words[i][t], drop);
      if ((words[i][t] & 0x7F7F7F7F) != 0) nonzero |= bit;
      if (drop > 0) lowered |= bit;
      if (has_a_quarter(folded[t])) stays_large |= bit;
    }
    const int64_t at = (((int64_t{chunk_of(i)} * args.tokens) + token) * 8) + unit;
    store_vector(static_cast<uint4*>(args.panels) + at,
                 uint4{folded[0], folded[1], folded[2], folded[3]});
  }
#pragma unroll
  for (int other = 1; other < 8; other *= 2) {
    stays_large |= __shfl_xor_sync(all_lanes, stays_large, other);
  }
  if (largest > greatest_row_scale) return largest == nan_scale;
  if (largest < least_row_scale) return nonzero == 0;
  return (nonzero & lowered & ~stays_large) == 0;
}

/// Each of the first n warps scans a row of weights, and each later warp folds a stretch of a
/// token.
__global__ void __launch_bounds__(pack_threads) fold(const __grid_constant__ FoldArgs args) {
  const int64_t warp = thread_number() / warp_size;
  allow_next_kernel();
  bool fits = true;
  if (warp < args.weights.n) {
    fits = scan_weights(args, warp);
  } else {
    const int stretches = (args.chunks + fold_chunks - 1) / fold_chunks;
    const auto job = static_cast<int>(warp - args.weights.n);
    if (job / stretches < args.tokens) fits = fold_stretch(args, job / stretches, job % stretches);
  }
  if (!fits) *args.needs_exact = 1;
}

}  // namespace

Kernel<FoldArgs> fold_kernel() { return entry<fold>(); }

}  // namespace tilewright::mx::on_cuda
