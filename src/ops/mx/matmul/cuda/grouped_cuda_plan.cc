// Chooses the rounds, the tile and the split-K of a grouped product on a GPU.
#include "ops/mx/matmul/cuda/grouped_cuda_plan.h"

#include <algorithm>

namespace tilewright::mx::on_cuda {

int64_t most_rows(const std::optional<ForcedTile>& forced) {
  return forced ? forced->round_rows : max_round_rows;
}

// The number of bands is greatest when one group has nearly all the rows, and the others one each.
Cut cut_of(int64_t rows, int64_t groups, int terms, int tile_tokens) {
  const int64_t busy = std::min(rows, groups);
  const int64_t bands = busy > 0 ? busy + (((rows * terms) - busy) / tile_tokens) : 0;
  return {terms, tile_tokens, static_cast<int>(bands)};
}

// A group that outgrows its tile decodes its weights twice, so the plan expects some groups to be
// half as large again as the average.
Workload workload_of(const Groups& groups, MXFormat format, int64_t n, int64_t k) {
  const int64_t larger_rows = std::min(groups.even_rows * 3 / 2, groups.rows);
  return {.format = format,
          .n = n,
          .k = k,
          .tokens = groups.even_rows * groups.terms,
          .most_tokens = larger_rows * groups.terms,
          .groups = groups.busy,
          .room_for_groups = std::min(groups.count, groups.rows),
          .room_for_tokens = groups.rows * groups.terms};
}

CudaGroupedProduct product_of(const char* op, const Groups& groups, const Workload& work,
                              bool allows_hopper, const cuda::Gpu& gpu,
                              std::optional<ForcedTile> forced) {
  const TileChoice choice = choose_tile(op, work, allows_hopper, /*may_fold=*/false, gpu, forced);
  const Cut cut = cut_of(groups.rows, groups.count, groups.terms, choice.tokens());
  return {choice, cut, choice.launch(ceil_div(work.n, choice.rows()) * work.matrices * cut.bands)};
}

CudaGroupedPlan make_cuda_grouped_plan(const CudaProduct& product, int64_t groups,
                                       const cuda::Gpu& gpu, std::optional<ForcedTile> forced) {
  const Shape& shape = product.shape;
  const int terms = product.terms;
  require_below(grouped_name, "K", shape.k, depth_bits);
  require_below(grouped_name, "E", groups, 30);
  const int64_t rows = std::min(rows_per_round(shape, terms), most_rows(forced));
  const int64_t even_rows = std::min(ceil_div(shape.m, std::max<int64_t>(groups, 1)), rows);
  const Groups round{rows, groups + 2, terms, even_rows, ceil_div(rows, even_rows)};
  const CudaGroupedProduct multiply =
      product_of(grouped_name, round, workload_of(round, product.format, shape.n, shape.k),
                 product.allows_hopper(), gpu, forced);
  cuda::Launch pack = pack_launch(shape.k, rows * terms, pack_room(gpu));
  pack.overlaps = multiply.launch.overlaps;
  return {rows, pack, multiply,
          cuda::per_thread("combine", multiply.choice.parts() * terms > 1 ? rows * shape.n : 0)};
}

}  // namespace tilewright::mx::on_cuda
