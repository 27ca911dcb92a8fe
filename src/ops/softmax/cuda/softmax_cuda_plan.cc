// Chooses the tiles and launches of softmax_grad_front and softmax_grad on a GPU.
#include "ops/softmax/cuda/softmax_cuda_plan.h"

#include <algorithm>

#include "ops/softmax/cuda/peeling.h"
#include "ops/softmax/cuda/softmax_cuda_kernels.h"

namespace tilewright::softmax::on_cuda {
namespace {

using cuda::power_of_two_for;
using cuda::warp_size;

constexpr int shared_block_threads = 256;

/// A launch with a group of `threads` for each tile of `count` sums. Groups of up to a warp share a
/// block.
cuda::Launch grouped(const char* kernel, int64_t count, int64_t splits, int64_t threads) {
  if (threads > warp_size) {
    return {kernel, count * splits, static_cast<int>(round_up(threads, warp_size))};
  }
  const int lanes = power_of_two_for(threads);
  const int groups = shared_block_threads / lanes;
  return {kernel, ceil_div(count, groups) * splits, lanes, groups};
}

CudaPlan along_rows(Result result, const Shape& shape, DType dtype, const cuda::Gpu& gpu) {
  const int pack =
      std::max(cuda::pack_size(dtype, shape.length), peeled_pack_size(dtype, shape.length));
  CudaPlan plan{.pack = pack, .sums = shape.outer, .tiles = {}};
  const int64_t packs = std::max<int64_t>(ceil_div(shape.length, pack), 1);
  const auto splits_with = [&](int items) { return ceil_div(packs, items * max_tile_threads); };
  int max_splits = gpu.tier == cuda::Tier::hopper ? cuda::max_cluster : 1;
  // A green context may have too few multiprocessors for the largest clusters.
  while (max_splits > 1 && gpu.clusters[static_cast<std::size_t>(max_splits)] == 0) --max_splits;

  // With few items for each thread, a multiprocessor has room for a second block, whose loads hide
  // the first block's reduction.
  plan.items = pack > 1 && packs <= 128 * few_items ? few_items : usual_items;
  const bool fused = result == Result::gradient && splits_with(most_items) <= max_splits;
  if (fused && splits_with(plan.items) > max_splits) plan.items = most_items;

  plan.splits = splits_with(plan.items);
  plan.tiles = grouped(fused ? "fused" : "dot", plan.sums, plan.splits,
                       ceil_div(packs, plan.splits * plan.items));
  if (fused) plan.tiles.cluster = static_cast<int>(plan.splits);
  return plan;
}

CudaPlan down_columns(Result result, const Shape& shape) {
  CudaPlan plan{.along_rows = false, .sums = shape.outer * shape.inner, .tiles = {}};
  const int64_t length = std::max<int64_t>(shape.length, 1);
  const int groups =
      power_of_two_for(ceil_div(length, 8), column_threads / power_of_two_for(plan.sums));
  const int lanes = column_threads / groups;
  plan.splits = ceil_div(length, groups * 32);
  plan.items = static_cast<int>(ceil_div(length, groups * plan.splits));
  plan.tiles = {result == Result::gradient && plan.splits == 1 ? "fused" : "dot",
                ceil_div(plan.sums, lanes) * plan.splits, lanes, groups};
  return plan;
}

}  // namespace

CudaPlan make_cuda_plan(Result result, const Shape& shape, DType dtype, const cuda::Gpu& gpu) {
  CudaPlan plan =
      shape.inner == 1 ? along_rows(result, shape, dtype, gpu) : down_columns(result, shape);
  if (plan.splits == plan.tiles.cluster) return plan;
  plan.merge = grouped("merge", plan.sums, 1,
                       plan.splits <= 256 ? std::min<int64_t>(plan.splits, warp_size) : 512);
  if (result == Result::gradient) {
    plan.apply = plan.tiles;
    plan.apply.kernel = "apply";
  }
  return plan;
}

cuda::PlanSummary CudaPlan::summary(Result result) const {
  return {op_name(result),
          {text(counted(sums, "sum"), " of ", counted(splits, "tile"), "; a thread holds ",
                counted(items, "pack"), " of ", counted(pack, "element"), " of each input")},
          {tiles, merge, apply}};
}

}  // namespace tilewright::softmax::on_cuda
