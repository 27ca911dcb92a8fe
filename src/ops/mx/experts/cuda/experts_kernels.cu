// The expert block's passes over its products' results: the activation, its derivative, and the sum
// of each token's slots.
#include "ops/mx/experts/cuda/experts_kernels.h"

#include "ops/mx/experts/cuda/packed_words.cuh"
#include "ops/mx/experts/gate.h"
#include "ops/mx/matmul/cuda/result_tiles.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

__device__ Gated<float> gated(const GatedActivation& activation, float gate, float up) {
  return apply_gate(activation, gate, up, [](float power) { return expf(power); });
}

__global__ void activate(const __grid_constant__ ActivateArgs args) {
  const auto [slot, word] = divide(thread_number(), args.hidden.row_words);
  const int row = slot < args.slots.count() ? args.slots.row_of_slot[slot] : -1;
  if (row < 0) return;
  const int64_t inner = args.hidden.k;
  const int64_t i = first_element(word);
  const int low = i < inner ? row : -1;
  const int high = i + 4 < inner ? row : -1;
  float sums[4];
  add_up(sums, args.gate_and_up,
         {{low, i}, {low, inner + i}, {high, i + 4}, {high, inner + i + 4}});

  // Past the end of the row both sums are zero, and so is their activation.
  store_word(args.hidden, row, word, gated(args.activation, sums[0], sums[1]).hidden,
             gated(args.activation, sums[2], sums[3]).hidden);
}

/// Adds up each token's weighted results, in the order of its slots.
__global__ void mix(const __grid_constant__ MixArgs args) {
  constexpr int batch = 4;
  const Slots& slots = args.slots;
  const auto [token, col] = divide(thread_number(), args.width);
  if (token >= slots.tokens) return;
  const int64_t end = (token + 1) * slots.per_token;
  float sum = 0;
#pragma unroll 1
  for (int64_t first = token * slots.per_token; first < end; first += batch) {
    Cell cells[batch];
    float weights[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int64_t slot = min(first + i, end - 1);
      cells[i] = {first + i < end ? slots.row_of_slot[slot] : -1, col};
      weights[i] = load_float(args.weight, args.weight_dtype, slots.first() + slot);
    }
    float results[batch];
    add_up(results, args.results, cells);
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (cells[i].row >= 0) sum = fmaf(weights[i], results[i], sum);
    }
  }
  store_float(row_at<void>(args.out.rows, slots.first_token + token), args.out.dtype, col, sum);
}

/// Returns this thread's share of the dot product of grad[token] and down_bias[expert].
__device__ float bias_gradient(const DifferentiateArgs& args, int slot) {
  const Slots& slots = args.slots;
  const void* grad =
      row_at<const void>(args.grad.rows, slots.first_token + (slot / slots.per_token));
  const int64_t expert = slots.index[slots.first() + slot] - slots.held.begin;
  float sum = 0;
  for (int64_t h = threadIdx.x; h < args.width; h += differentiate_threads) {
    sum = fmaf(load_float(grad, args.grad.dtype, h), bias_of(args.down_bias, h, expert), sum);
  }
  return sum;
}

__global__ void __launch_bounds__(differentiate_threads)
    differentiate(const __grid_constant__ DifferentiateArgs args) {
  const auto slot = static_cast<int>(blockIdx.x);
  if (slot >= args.slots.count()) return;
  const int64_t row = args.slots.row_of_slot[slot];
  const int64_t inner = args.gate_and_up.n / 2;
  float sum = 0;
#pragma unroll 1
  for (int64_t i = threadIdx.x; row >= 0 && i < inner; i += differentiate_threads) {
    const float back = args.back[(row * inner) + i];
    float sums[2];
    add_up(sums, args.gate_and_up, {{row, i}, {row, inner + i}});
    const Gated<float> at = gated(args.activation, sums[0], sums[1]);
    sum = fmaf(back, at.hidden, sum);
    if (args.gradients == nullptr) continue;
    const int64_t of_gate = (2 * row * inner) + i;
    store_float(args.gradients, args.gradients_dtype, of_gate, back * at.by_gate);
    store_float(args.gradients, args.gradients_dtype, of_gate + inner, back * at.by_up);
  }

  if (args.out_weight == nullptr) return;
  if (row >= 0 && args.down_bias.data != nullptr) sum += bias_gradient(args, slot);
  sum = group_sum(sum);
  if (threadIdx.x == 0) {
    store_float(args.out_weight, args.out_weight_dtype, args.slots.first() + slot, sum);
  }
}

}  // namespace

Kernel<ActivateArgs> activate_kernel() { return entry<activate>(); }
Kernel<MixArgs> mix_kernel() { return entry<mix>(); }
Kernel<DifferentiateArgs> differentiate_kernel() { return entry<differentiate>(); }

}  // namespace tilewright::mx::on_cuda
