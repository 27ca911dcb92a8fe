#include "ops/mx/matmul/cuda/grouped_plan.h"

#include <algorithm>

#include "ops/mx/experts/cuda/route_kernels.h"
#include "ops/mx/matmul/cuda/backward_kernels.h"

namespace tilewright::mx {
namespace {

using cuda::per_thread;

/// Of one round.
struct Groups {
  int64_t rows;
  int64_t count;
  int terms;
  int64_t even_rows;  ///< In each busy group, if they are even.
  int64_t busy;       ///< How many of those there would be.
};

int64_t most_rows(const std::optional<ForcedTile>& forced) {
  return forced ? forced->round_rows : max_round_rows;
}

/// Most spans come of giving every group one row, and one group the rest.
Cut cut_of(int64_t rows, int64_t groups, int terms, int tile_tokens) {
  const int64_t busy = std::min(rows, groups);
  const int64_t spans = busy > 0 ? busy + (((rows * terms) - busy) / tile_tokens) : 0;
  return {terms, tile_tokens, static_cast<int>(spans)};
}

/// `matrices` of `n` rows each meet the same activations.
CudaGroupedProduct product_of(const char* op, const Groups& groups, int matrices, int64_t n,
                              int64_t k, const cuda::Gpu& gpu, std::optional<ForcedTile> forced) {
  // A group that spills over its tile decodes its weights again, so leave room for larger ones.
  const int64_t larger_rows = std::min(groups.even_rows * 3 / 2, groups.rows);
  const int index = forced ? forced->tile : portable_tile_for(op, larger_rows * groups.terms, gpu);
  const PortableTile& tile = portable_tile(index);
  const int64_t across = matrices * ceil_div(n, tile.rows());
  const int64_t even_spans = groups.busy * ceil_div(groups.even_rows * groups.terms, tile.tokens);
  const int split = forced ? forced->split : portable_split(tile, even_spans * across, k, gpu);
  const Cut cut = cut_of(groups.rows, groups.count, groups.terms, tile.tokens);
  return {index, split, cut, portable_launch(tile, cut.spans * across * split)};
}

}  // namespace

CudaGroupedPlan make_cuda_grouped_plan(const Shape& shape, int64_t groups, int terms,
                                       const cuda::Gpu& gpu, std::optional<ForcedTile> forced) {
  require_below(grouped_name, "K", shape.k, depth_bits);
  require_below(grouped_name, "E", groups, 30);
  const int64_t rows = std::min(rows_per_round(shape, terms), most_rows(forced));
  const int64_t even_rows = std::min(ceil_div(shape.m, std::max<int64_t>(groups, 1)), rows);
  const Groups round{rows, groups + 2, terms, even_rows, ceil_div(rows, even_rows)};
  const CudaGroupedProduct product =
      product_of(grouped_name, round, 1, shape.n, shape.k, gpu, forced);
  return {rows, prepare_launch(shape.k, rows * terms, gpu.multiprocessors), product,
          per_thread("combine", product.split * terms > 1 ? rows * shape.n : 0)};
}

Cut make_cuda_backward_cut(int64_t rows, int64_t groups) {
  require_below(grouped_backward_name, "M", rows, 36);
  require_below(grouped_backward_name, "E", groups, 30);
  return cut_of(rows, groups + 2, 1, backward_tile);
}

CudaExpertsPlan make_cuda_experts_plan(const char* op, const ExpertsShape& shape, int terms,
                                       const cuda::Gpu& gpu, std::optional<ForcedTile> forced) {
  require_below(op, "H", shape.width, depth_bits);
  require_below(op, "I", shape.inner, depth_bits);
  require_below(op, "E", shape.held.size(), 30);
  require_below(op, "slots", shape.slots, 16);

  // Equal rounds, whose products each take up to `round_bytes`.
  const int64_t row_bytes = 4 * terms * std::max({2 * shape.inner, shape.width, int64_t{1}});
  const int64_t room = std::min(round_bytes / row_bytes, most_rows(forced));
  const int64_t most_tokens = std::max<int64_t>(room / std::max<int64_t>(shape.slots, 1), 1);
  const int64_t tokens = ceil_div(shape.tokens, ceil_div(shape.tokens, most_tokens));

  const int64_t rows = tokens * shape.slots;
  const int64_t held = shape.held.size();
  const int64_t total = std::max<int64_t>(shape.total_experts, 1);
  const int64_t busy = 1 + (((std::min(rows, total) * held) - 1) / total);
  const Groups round{rows, held, terms, 1 + ((rows - 1) / total), busy};
  cuda::Launch route = per_thread("route", tokens * words_in(shape.width), route_threads);
  ++route.blocks;
  return {.round_tokens = tokens,
          .route = route,
          .gate_and_up = product_of(op, round, 2, shape.inner, shape.width, gpu, forced),
          .activate = per_thread("activate", rows * words_in(shape.inner)),
          .down = product_of(op, round, 1, shape.width, shape.inner, gpu, forced),
          .mix = per_thread("mix", tokens * shape.width),
          .backward = cut_of(rows, held, 1, backward_tile),
          .differentiate = {"differentiate", rows, differentiate_threads}};
}

}  // namespace tilewright::mx
