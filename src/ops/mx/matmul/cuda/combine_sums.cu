// The pass after the matrix kernel, on both tiers: it adds up the terms and the parts of split-K.
#include "ops/mx/matmul/cuda/bfloat16_terms.cuh"
#include "ops/mx/matmul/cuda/result_tiles.cuh"

namespace tilewright::mx::on_cuda {
namespace {

using namespace cuda;

__global__ void combine(const __grid_constant__ CombineArgs args) {
  const auto [row, col] = divide(thread_number(), args.n);
  if (row >= args.partial.rows) return;
  float sum[1];
  add_up(sum, args.partial, {{row, col}});
  store_float(args.result.data, args.result.dtype, (row * args.result.stride) + col,
              sum[0] + bias_of(args.result.bias, col));
}

}  // namespace

Kernel<CombineArgs> combine_kernel() { return entry<combine>(); }

}  // namespace tilewright::mx::on_cuda
