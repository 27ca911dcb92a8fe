// The products' backward passes. The sum runs across the weights' rows, so each step decodes 32
// rows of a tile into shared memory, as bfloat16 pairs of neighbouring rows.
#include "ops/mx/matmul/cuda/portable_backward.h"

#include "cuda/pack.cuh"
#include "ops/mx/format/cuda/codes.cuh"
#include "ops/mx/matmul/cuda/bfloat16_terms.cuh"

namespace tilewright::mx::gpu {
namespace {

using namespace cuda;

constexpr int step_pairs = 16;
constexpr int step_depth = 2 * step_pairs;
constexpr int octet_size = 8;
constexpr int token_items = backward_tile * step_pairs / backward_threads;
static_assert(backward_tile / octet_size * step_pairs == backward_threads);

// Eight warps take 64 tokens by 32 columns each, in fragments of 16 by 8.
constexpr int token_fragments = 4;
constexpr int column_fragments = 4;

/// How many bfloat16 add up to a T exactly.
template <class T>
constexpr int terms_of = std::is_same_v<T, BFloat16> ? 1 : (std::is_same_v<T, Half> ? 2 : 3);

/// The padding spreads a fragment's words over all banks.
template <int terms>
struct Step {
  uint32_t grad[terms][backward_tile][step_pairs + 4];
  uint32_t weights[step_pairs][backward_tile + 8];
};

/// Eight neighbouring elements of a row of weights. All is zero where there are none.
struct Octet {
  uint32_t words[2] = {};
  uint32_t scale = 0;
};

__device__ Octet load_octet(const BackwardArgs& args, const WeightRows& weights, int64_t row,
                            int64_t col) {
  Octet octet;
  if (row >= weights.n || col >= weights.k) return octet;
  const int bytes = args.format == MXFormat::e2m1 ? 4 : 8;
  const int64_t first = args.format == MXFormat::e2m1 ? col >> 1 : col;
  const uint8_t* codes = weights.data.first + (row * weights.data.stride) + first;
  octet.scale = weights.scale.first[(row * weights.scale.stride) + (col / block_size)];
  if (args.aligned && first + bytes <= args.row_bytes) {
    const auto* words = reinterpret_cast<const uint32_t*>(codes);
    octet.words[0] = words[0];
    if (bytes == 8) octet.words[1] = words[1];
    return octet;
  }
  uint64_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < bytes && first + i < args.row_bytes; ++i) {
    bits |= uint64_t{codes[i]} << (8 * i);
  }
  octet.words[0] = static_cast<uint32_t>(bits);
  octet.words[1] = static_cast<uint32_t>(bits >> 32);
  return octet;
}

template <MXFormat format>
__device__ void decode_pairs(const Octet (&rows)[2], uint32_t* pairs) {
  const auto value = [](const Octet& octet, int e) {
    const int bit = e * Element<format>::bits;
    return element_value<format>(octet.words[bit / 32] >> (bit % 32)) * scale_value(octet.scale);
  };
#pragma unroll
  for (int e = 0; e < octet_size; ++e) {
    pairs[e] = to_bfloat16_pair(value(rows[0], e), value(rows[1], e));
  }
}

/// What a block multiplies.
template <class T>
struct Operands {
  const T* const* grad_rows;  ///< In shared memory; null past the band's end.
  WeightRows weights;         ///< No rows if it has no group.
};

/// The whole block must call.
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
  return {grad_rows, weights};
}

/// A thread's part of a step, on its way from global to shared memory.
template <class T>
struct Incoming {
  T grad[token_items][2];
  Octet weights[2];

  __device__ void load(const BackwardArgs& args, const Operands<T>& from, int64_t col, int64_t n) {
    const int64_t minor = threadIdx.x % step_pairs;
    const int64_t major = threadIdx.x / step_pairs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights[half] =
          load_octet(args, from.weights, n + (2 * major) + half, col + (minor * octet_size));
      const int64_t at = n + (2 * minor) + half;
#pragma unroll
      for (int item = 0; item < token_items; ++item) {
        const T* row = from.grad_rows[major + (item * step_pairs)];
        grad[item][half] = row != nullptr && at < from.weights.n ? row[at] : T{};
      }
    }
  }

  __device__ void store(MXFormat format, Step<terms_of<T>>& step) const {
    const unsigned minor = threadIdx.x % step_pairs;
    const unsigned major = threadIdx.x / step_pairs;
    uint32_t* pairs = &step.weights[major][minor * octet_size];
    if (format == MXFormat::e2m1) {
      decode_pairs<MXFormat::e2m1>(weights, pairs);
    } else if (format == MXFormat::e4m3) {
      decode_pairs<MXFormat::e4m3>(weights, pairs);
    } else {
      decode_pairs<MXFormat::e5m2>(weights, pairs);
    }
#pragma unroll
    for (int item = 0; item < token_items; ++item) {
      const unsigned row = major + (item * step_pairs);
      if constexpr (std::is_same_v<T, BFloat16>) {
        step.grad[0][row][minor] = grad[item][0].bits | (uint32_t{grad[item][1].bits} << 16);
      } else {
        float low = widen(grad[item][0]);
        float high = widen(grad[item][1]);
#pragma unroll
        for (int term = 0; term < terms_of<T>; ++term) {
          step.grad[term][row][minor] = take_term(low) | (take_term(high) << 16);
        }
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(backward_threads, 1)
    multiply_by_weights(const __grid_constant__ BackwardArgs args) {
  constexpr int terms = terms_of<T>;
  auto& step = block_shared<Step<terms>>();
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

  // Later terms have sums of their own: their zeros would turn an infinite weight into NaN.
  constexpr int sets = terms > 1 ? 2 : 1;
  float sums[sets][token_fragments][column_fragments][4] = {};

  // The next step's loads are in flight during this one's products.
  Incoming<T> incoming;
  incoming.load(args, operands, first_col, 0);
#pragma unroll 1
  for (int64_t n = 0; n < operands.weights.n; n += step_depth) {
    __syncthreads();
    incoming.store(args.format, step);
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
      if (col < args.weights.k) store_float(out, args.out_dtype, col, sum);
    }
  }
}

__global__ void __launch_bounds__(warp_size* bias_groups)
    sum_rows(const __grid_constant__ BiasArgs args) {
  const auto [group, across] = divide(blockIdx.x, args.blocks_across);
  const int64_t col = (across * warp_size) + threadIdx.x;
  Range rows{0, args.m};
  if (args.offsets.data != nullptr) {  // another kernel reports any that are bad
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

}  // namespace

Kernel<BackwardArgs> backward_kernel(DType grad_dtype) {
  return with_float_type(grad_dtype, [&]<class T>() { return entry<multiply_by_weights<T>>(); });
}

Kernel<BiasArgs> bias_backward_kernel() { return entry<sum_rows>(); }

}  // namespace tilewright::mx::gpu
