// The backward passes' small kernels: one before the matrix kernel, one after it, and the gradient
// of the bias.
#include "cuda/pack.cuh"
#include "ops/mx/matmul/cuda/backward_kernel_args.h"
#include "ops/mx/matmul/cuda/bfloat16_terms.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

/// What a thread of a pass takes. Each slot has `blocks_across` blocks.
struct Unit {
  int64_t slot;
  int64_t column;
  int64_t token;
  int group;
  bool has_token;

  __device__ Unit(const BandRound& bands, const Divisor& blocks_across, int size) {
    const Division block = divide(blockIdx.x, blocks_across);
    const auto number = static_cast<uint32_t>(block.quotient);
    const Band band = bands[number / bands.tile_tokens];
    const auto place = static_cast<int>(number % bands.tile_tokens);
    slot = number;
    column = ((block.remainder * backward_pass_threads) + threadIdx.x) * size;
    token = band.first + place;
    group = band.group;
    has_token = place < band.count;
  }
};

/// Gives zeros past the row's end.
template <class T>
__device__ void load_unit(float (&values)[grad_unit], const SplitTermsArgs& args,
                          const Unit& unit) {
  using P = VectorPack<T>;
  const T* from =
      static_cast<const T*>(args.grad.data) + args.grad.offset_of(unit.token) + unit.column;
  const int64_t left = args.n - unit.column;
  if (left >= grad_unit && reinterpret_cast<uintptr_t>(from) % vector_bytes == 0) {
#pragma unroll
    for (int first = 0; first < grad_unit; first += P::size) {
      float some[P::size];
      P::load(from + first).unpack(some);
      memcpy(values + first, some, sizeof some);
    }
  } else {
#pragma unroll
    for (int e = 0; e < grad_unit; ++e) values[e] = widen(e < left ? from[e] : T{});
  }
}

__global__ void __launch_bounds__(backward_pass_threads)
    split_terms(const __grid_constant__ SplitTermsArgs args) {
  const Unit unit(args.bands, args.blocks_across, grad_unit);
  if (!unit.has_token || unit.group == Band::no_group || unit.column >= args.n) return;
  float values[grad_unit];
  if (args.grad_dtype == DType::bfloat16) {
    load_unit<BFloat16>(values, args, unit);
  } else if (args.grad_dtype == DType::float16) {
    load_unit<Half>(values, args, unit);
  } else {
    load_unit<float>(values, args, unit);
  }
  if (args.tensor_scales.data != nullptr) {
#pragma unroll
    for (int e = 0; e < grad_unit; ++e) {
      if (unit.column + e < args.n) values[e] *= args.tensor_scales.of(unit.column + e, unit.group);
    }
  }

  auto* to =
      static_cast<BFloat16*>(args.out) + (unit.slot * round_up(args.n, grad_unit)) + unit.column;
  const auto pair = [&](int e) { return take_term(values[e]) | (take_term(values[e + 1]) << 16); };
#pragma unroll 1
  for (int term = 0; term < args.terms; ++term) {
    store_vector(to + (term * args.term_stride), uint4{pair(0), pair(2), pair(4), pair(6)});
  }
}

__global__ void __launch_bounds__(backward_pass_threads)
    add_parts(const __grid_constant__ AddPartsArgs args) {
  using P = Pack<float, result_unit>;
  const Unit unit(args.bands, args.blocks_across, result_unit);
  if (!unit.has_token || unit.column >= args.k) return;
  const float* from = args.sums + (unit.slot * round_up(args.k, result_unit)) + unit.column;
  float sums[result_unit];
  P::load(from).unpack(sums);
#pragma unroll 8
  for (int part = 1; part < args.parts; ++part) {
    float more[result_unit];
    P::load(from + (part * args.part_stride)).unpack(more);
#pragma unroll
    for (int e = 0; e < result_unit; ++e) sums[e] += more[e];
  }
  void* out = row_at<void>(args.out, unit.token);
#pragma unroll
  for (int e = 0; e < result_unit; ++e) {
    if (unit.column + e < args.k) store_float(out, args.out_dtype, unit.column + e, sums[e]);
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

}  // namespace

Kernel<SplitTermsArgs> split_terms_kernel() { return entry<split_terms>(); }
Kernel<AddPartsArgs> add_parts_kernel() { return entry<add_parts>(); }
Kernel<BiasArgs> bias_backward_kernel() { return entry<sum_rows>(); }

}  // namespace tilewright::mx::on_cuda
