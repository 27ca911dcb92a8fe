// The products' backward passes. The sum runs across the weights' rows, so each step decodes 32
// rows of a tile into shared memory, as bfloat16 pairs of neighbouring rows.
//
// A tensor scale that is the same for all rows of a matrix multiplies the sums. Scales that vary
// between rows multiply the gradient instead, in float32, so the gradient then takes three terms
// whatever its dtype.
#include "ops/mx/matmul/cuda/portable_backward.h"

#include "cuda/pack.cuh"
#include "ops/mx/format/cuda/bfloat16_decoder.cuh"
#include "ops/mx/matmul/cuda/bfloat16_terms.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

constexpr int step_pairs = 16;
constexpr int step_depth = 2 * step_pairs;
constexpr int token_items = backward_tile * step_pairs / backward_threads;
static_assert(backward_tile / octet_size * step_pairs == backward_threads);

// Eight warps take 64 tokens by 32 columns each, in fragments of 16 by 8.
constexpr int token_fragments = 4;
constexpr int column_fragments = 4;

/// What a kernel is compiled for.
template <class T, MXFormat weights, bool vary>
struct Variant {
  using Grad = T;
  static constexpr MXFormat format = weights;
  static constexpr bool scales_grad = vary;
  static constexpr bool scales_sums = describe(weights).has_tensor_scale && !vary;

  /// How many bfloat16 terms hold the gradient exactly, after any scaling.
  static constexpr int terms =
      vary || std::is_same_v<T, float> ? 3 : (std::is_same_v<T, Half> ? 2 : 1);
};

/// Both operands of a step. The padding spreads a fragment's words over all banks.
template <int terms>
struct StepPanels {
  uint32_t grad[terms][backward_tile][step_pairs + 4];
  alignas(vector_bytes) uint32_t weights[step_pairs][backward_tile + 8];
};

/// Returns zeros for anything outside the matrix.
template <MXFormat format>
__device__ Octet<format> load_octet(const BackwardArgs& args, const WeightRows& weights,
                                    int64_t row, int64_t col) {
  constexpr int words = Run<format>::octet_words;
  Octet<format> octet;
  if (row >= weights.n || col >= weights.k) return octet;
  const auto number = static_cast<uint64_t>(col) / octet_size;
  const auto first = static_cast<int64_t>(number * 4 * words);
  const auto block = static_cast<int64_t>(number / (Run<format>::block_size / octet_size));
  const uint8_t* codes = weights.data.first + (row * weights.data.stride) + first;
  octet.scale = weights.scale.first[(row * weights.scale.stride) + block];
  if (args.aligned && first + (4 * words) <= args.row_bytes) {
#pragma unroll
    for (int w = 0; w < words; ++w) octet.words[w] = reinterpret_cast<const uint32_t*>(codes)[w];
    return octet;
  }
  uint64_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < 4 * words && first + i < args.row_bytes; ++i) {
    bits |= uint64_t{codes[i]} << (8 * i);
  }
#pragma unroll
  for (int w = 0; w < words; ++w) octet.words[w] = static_cast<uint32_t>(bits >> (32 * w));
  return octet;
}

/// What a block multiplies.
template <class T>
struct Operands {
  const T* const* grad_rows;  ///< In shared memory; null past the band's end.
  WeightRows weights;         ///< It has no rows if the band has no group.
  int group;
};

/// Finds the band's rows of the gradient, and its group's weights. The whole block must call.
template <class T>
__device__ Operands<T> operands_of(const BackwardArgs& args, const Band& band) {
  auto& grad_rows = block_shared<const T* [backward_tile]>();
  const auto place = static_cast<int>(threadIdx.x);
  if (place < backward_tile) grad_rows[place] = nullptr;
  if (place < band.count) {
    const int64_t row =
        args.sources != nullptr ? args.sources[band.first + place] : band.first + place;
    grad_rows[place] = static_cast<const T*>(args.grad) + (row * args.grad_stride);
  }
  __syncthreads();

  WeightRows weights = args.weights;
  weights.data.first += band.group * args.strides.data;
  weights.scale.first += band.group * args.strides.scale;
  if (band.group == Band::no_group) weights.n = 0;
  return {grad_rows, weights, band.group};
}

/// A thread's part of a step, on its way from global to shared memory.
template <class V>
struct Incoming {
  using T = typename V::Grad;

  T grad[token_items][2];
  Octet<V::format> weights[2];
  float tensor_scales[2];  ///< Of the rows that `grad` meets, if they vary.

  __device__ void load(const BackwardArgs& args, const Operands<T>& from, int64_t col, int64_t n) {
    const int64_t minor = threadIdx.x % step_pairs;
    const int64_t major = threadIdx.x / step_pairs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights[half] = load_octet<V::format>(args, from.weights, n + (2 * major) + half,
                                            col + (minor * octet_size));
      const int64_t at = n + (2 * minor) + half;
      if constexpr (V::scales_grad) {
        tensor_scales[half] = at < from.weights.n ? args.tensor_scales.of(at, from.group) : 0;
      }
#pragma unroll
      for (int item = 0; item < token_items; ++item) {
        const T* row = from.grad_rows[major + (item * step_pairs)];
        grad[item][half] = row != nullptr && at < from.weights.n ? row[at] : T{};
      }
    }
  }

  __device__ void store(StepPanels<V::terms>& step) const {
    const unsigned minor = threadIdx.x % step_pairs;
    const unsigned major = threadIdx.x / step_pairs;
    uint32_t pairs[octet_size];
    decode_across_rows(pairs, weights);
#pragma unroll
    for (int e = 0; e < octet_size; ++e) step.weights[major][(minor * octet_size) + e] = pairs[e];
#pragma unroll
    for (int item = 0; item < token_items; ++item) {
      const unsigned row = major + (item * step_pairs);
      if constexpr (V::terms == 1) {
        step.grad[0][row][minor] = grad[item][0].bits | (uint32_t{grad[item][1].bits} << 16);
      } else {
        float low = widen(grad[item][0]);
        float high = widen(grad[item][1]);
        if constexpr (V::scales_grad) {
          low *= tensor_scales[0];
          high *= tensor_scales[1];
        }
#pragma unroll
        for (int term = 0; term < V::terms; ++term) {
          step.grad[term][row][minor] = take_term(low) | (take_term(high) << 16);
        }
      }
    }
  }
};

template <class V>
__global__ void __launch_bounds__(backward_threads, 1)
    multiply_by_weights(const __grid_constant__ BackwardArgs args) {
  using T = typename V::Grad;
  constexpr int terms = V::terms;
  auto& step = block_shared<StepPanels<terms>>();
  const Division tile = divide(blockIdx.x, args.tiles_across);
  const int64_t first = tile.quotient * backward_tile;
  const Band band =
      args.bands != nullptr
          ? args.bands[tile.quotient]
          : Band{first, static_cast<int>(min(args.m - first, int64_t{backward_tile})), 0};
  if (band.count == 0) return;
  const Operands<T> operands = operands_of<T>(args, band);
  const int64_t first_col = tile.remainder * backward_tile;
  const int warp = static_cast<int>(threadIdx.x / warp_size);
  const int warp_token = warp / 4 * 16 * token_fragments;
  const int warp_col = warp % 4 * 8 * column_fragments;
  const int quad = lane_number() / 4;
  const int member = lane_number() % 4;

  // Later terms have separate sums, because a zero term times an infinite weight is NaN.
  constexpr int sets = terms > 1 ? 2 : 1;
  float sums[sets][token_fragments][column_fragments][4] = {};

  // The next step's loads are in flight during this one's products.
  Incoming<V> incoming;
  incoming.load(args, operands, first_col, 0);
#pragma unroll 1
  for (int64_t n = 0; n < operands.weights.n; n += step_depth) {
    __syncthreads();
    incoming.store(step);
    __syncthreads();
    incoming.load(args, operands, first_col, n + step_depth);
    if (first_col + warp_col >= args.weights.k) continue;
#pragma unroll 1
    for (int first_pair = 0; first_pair < step_pairs; first_pair += 8) {
      const int pair = first_pair + member;
      uint32_t b[column_fragments][2];
#pragma unroll
      for (int c = 0; c < column_fragments; ++c) {
        b[c][0] = step.weights[pair][warp_col + (8 * c) + quad];
        b[c][1] = step.weights[pair + 4][warp_col + (8 * c) + quad];
      }
#pragma unroll
      for (int t = 0; t < token_fragments; ++t) {
        if (warp_token + (16 * t) >= band.count) break;
        const int row = warp_token + (16 * t) + quad;
#pragma unroll
        for (int term = 0; term < terms; ++term) {
          const auto& grad = step.grad[term];
          const uint32_t a[4] = {grad[row][pair], grad[row + 8][pair], grad[row][pair + 4],
                                 grad[row + 8][pair + 4]};
#pragma unroll
          for (int c = 0; c < column_fragments; ++c) {
            mma_bfloat16(sums[term > 0 ? sets - 1 : 0][t][c], a, b[c][0], b[c][1]);
          }
        }
      }
    }
  }

  const float scale =
      V::scales_sums && operands.weights.n > 0 ? args.tensor_scales.of(0, band.group) : 1;
#pragma unroll
  for (int r = 0; r < 2 * token_fragments; ++r) {
    const int place = warp_token + (8 * r) + quad;
    if (place >= band.count) break;
    void* out = row_at<void>(args.out, band.first + place);
#pragma unroll
    for (int c = 0; c < 2 * column_fragments; ++c) {
      const int64_t col = first_col + warp_col + (c / 2 * 8) + (2 * member) + (c % 2);
      const int slot = (r % 2 * 2) + (c % 2);
      float sum = sums[0][r / 2][c / 2][slot];
      if (sets > 1 && isfinite(sum)) sum += sums[sets - 1][r / 2][c / 2][slot];
      if (V::scales_sums) sum *= scale;
      if (col < args.weights.k) store_float(out, args.out_dtype, col, sum);
    }
  }
}

/// Computes the gradient of the bias, summing in float64.
__global__ void __launch_bounds__(warp_size* bias_groups)
    sum_rows(const __grid_constant__ BiasArgs args) {
  const auto [group, across] = divide(blockIdx.x, args.blocks_across);
  const int64_t col = (across * warp_size) + threadIdx.x;
  Range rows{0, args.m};
  // `read_offsets` reports bad offsets, so here they are only clamped.
  if (args.offsets.data != nullptr) {
    const auto clamped = [&](int64_t i) { return min(max(args.offsets[i], int64_t{0}), args.m); };
    rows = {clamped(group), clamped(group + 1)};
  }
  double sum = 0;
#pragma unroll 4
  for (int64_t row = rows.begin + threadIdx.y; col < args.n && row < rows.end; row += bias_groups) {
    sum += load_float(args.grad, args.grad_dtype, (row * args.grad_stride) + col);
  }
  auto& group_sums = block_shared<double[bias_groups][warp_size]>();
  group_sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || col >= args.n) return;
  for (int y = 1; y < bias_groups; ++y) sum += group_sums[y][threadIdx.x];
  store_float(row_at<void>(args.out, group), args.out_dtype, col, static_cast<float>(sum));
}

template <class T, MXFormat format>
Kernel<BackwardArgs> kernel_for(bool scales_vary) {
  if constexpr (describe(format).has_tensor_scale) {
    if (scales_vary) return entry<multiply_by_weights<Variant<T, format, true>>>();
  }
  return entry<multiply_by_weights<Variant<T, format, false>>>();
}

}  // namespace

Kernel<BackwardArgs> backward_kernel(DType grad_dtype, MXFormat format, bool scales_vary) {
  return with_float_type(grad_dtype, [&]<class T>() {
    return with_format(format,
                       [&]<MXFormat weights>() { return kernel_for<T, weights>(scales_vary); });
  });
}

Kernel<BiasArgs> bias_backward_kernel() { return entry<sum_rows>(); }

}  // namespace tilewright::mx::on_cuda
