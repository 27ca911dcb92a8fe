// Chooses between sorting and atomics for a scatter on a GPU, and sizes its launches.
#include "ops/scatter/cuda/scatter_cuda_plan.h"

#include <algorithm>

#include "ops/scatter/cuda/div_cuda_kernels.h"

namespace tilewright::scatter::on_cuda {
namespace {

using cuda::per_thread;
using cuda::power_of_two_for;
using cuda::warp_size;

/// Throws unless positions and keys fit in 32 bits, which makes the sort twice as fast as 64 bits
/// would.
Sizes sizes_within_32_bits(const char* op, const Shape& shape, int64_t lists) {
  const Checks check(op);
  const Sizes sizes{lists, lists == 1 ? shape.batches : 1, shape.length, shape.segments};
  if (sizes.entries() >= INT32_MAX) {
    check.fail("index must have fewer than 2^31 - 1 elements on a GPU, not counting those ",
               "that a row shares, got ", sizes.entries());
  }
  if (sizes.keys() >= INT32_MAX) {
    check.fail("out must have fewer than 2^31 - 1 segments on a GPU, got ", sizes.keys());
  }
  return sizes;
}

RowLayout layout_of(int64_t width, int pack) {
  const int lanes = power_of_two_for(width / pack);
  return {width, lanes, std::max<int64_t>(ceil_div(width / pack, lanes), 1)};
}

void plan_tree(CudaMeanPlan& plan) {
  const Sizes& sizes = plan.sizes;
  const int64_t tiles = plan.layout.width > 0 ? sizes.copies * plan.layout.tiles.value : 0;
  plan.leaves = per_thread("leaves", sizes.leaves() * tiles * plan.node_team, mean_threads);
  plan.branches = per_thread("branches", sizes.branches() * tiles * plan.node_team, mean_threads);
  plan.segments = per_thread("segments", sizes.keys() * tiles * plan.team, mean_threads);
}

void plan_sorted(CudaMeanPlan& plan) {
  const Sizes& sizes = plan.sizes;
  // A team gets enough lanes to load all the rows of an average segment at once.
  const int64_t slots =
      ceil_div(sizes.length, std::max<int64_t>(sizes.segments, 1) * rows_in_flight);
  plan.team = power_of_two_for(plan.layout.lanes * std::max<int64_t>(slots, 1));
  plan.keys = per_thread("keys", sizes.entries(), mean_threads);
  plan.offsets = per_thread("offsets", std::max(sizes.keys() + 1, sizes.leaves()), mean_threads);
  plan_tree(plan);
}

void plan_atomic(CudaMeanPlan& plan) {
  const Sizes& sizes = plan.sizes;
  plan.add = per_thread(
      "add", round_up(sizes.entries(), warp_size) * sizes.copies * plan.layout.tiles.value,
      mean_threads);
  plan.divide = per_thread("divide", sizes.keys() * sizes.copies * (plan.layout.width / plan.pack),
                           mean_threads);
}

}  // namespace

CudaDivPlan make_cuda_div_plan(int64_t rows, int64_t cols, DType dtype, bool aligned) {
  const int pack = aligned ? cuda::pack_size(dtype, cols) : 1;
  return {pack, per_thread("divide", ceil_div(rows * (cols / pack), div_items), div_threads)};
}

cuda::PlanSummary CudaDivPlan::summary() const {
  return {div_name,
          {text("a thread takes ", div_items, " packs of ", counted(pack, "element"))},
          {launch}};
}

CudaMeanPlan make_cuda_mean_plan(const Shape& shape, int64_t lists, DType dtype, bool deterministic,
                                 bool aligned) {
  CudaMeanPlan plan;
  plan.sizes = sizes_within_32_bits(mean_name, shape, lists);

  // Sorting costs the same at any width, while atomics cost more for wider rows. From 64 columns
  // on, sorting is faster, provided that there are enough rows to hide its ten launches.
  const bool has_result = shape.batches * shape.segments * shape.width > 0;
  plan.atomic =
      !deterministic && has_result && (shape.width < 64 || plan.sizes.entries() < 1 << 20);
  if (plan.atomic) {
    plan.pack = aligned && shape.width % atomic_pack == 0 ? atomic_pack : 1;
  } else {
    plan.pack = cuda::pack_size(dtype, shape.width);
  }
  plan.layout = layout_of(shape.width, plan.pack);
  (plan.atomic ? plan_atomic : plan_sorted)(plan);
  return plan;
}

CudaMeanPlan make_cuda_fold_plan(const char* op, const Shape& shape, int64_t lists, int pack) {
  CudaMeanPlan plan;
  plan.sizes = sizes_within_32_bits(op, shape, lists);
  plan.pack = pack;
  plan.layout = layout_of(shape.width, pack);
  plan_sorted(plan);
  return plan;
}

CudaMeanPlan widened(CudaMeanPlan plan, int pack) {
  const RowLayout layout = layout_of(plan.layout.width, pack);
  const int shrink = plan.layout.lanes / layout.lanes;
  plan.pack = pack;
  plan.layout = layout;
  plan.team /= shrink;
  plan.node_team /= shrink;
  plan_tree(plan);
  return plan;
}

cuda::PlanSummary CudaMeanPlan::summary() const {
  const std::string row =
      text("a row takes ", counted(layout.tiles.value, "tile"), " of ",
           counted(layout.lanes, "lane"), ", each with ", counted(pack, "element"));
  if (atomic) return {mean_name, {row, "rows are added with atomics"}, {add, divide}};
  return {mean_name,
          {row, text("after keys, CUB sorts ", sizes.key_bits(), " bits of them"),
           text("a leaf is ", tree_fan, " sorted rows of one segment, a branch ", tree_fan,
                " leaves; a segment takes ", counted(team, "lane"), " for each tile")},
          {keys, offsets, leaves, branches, segments}};
}

}  // namespace tilewright::scatter::on_cuda
