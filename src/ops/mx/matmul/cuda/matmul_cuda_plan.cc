// Chooses the tier and the rounds of mx_matmul on a GPU, and sizes its launches.
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"

#include <algorithm>

#include "cuda/residency.h"
#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {
namespace {

using cuda::per_thread;
using cuda::warp_size;

/// Returns `choice` with a test's tile and split-K, if there is one. Every part of K keeps a stage.
template <class Choice>
TileChoice overridden(Choice choice, const std::optional<ForcedTile>& forced, int64_t k) {
  if (forced) {
    choice.tile = forced->tile;
    choice.split_k = static_cast<int>(std::clamp<int64_t>(choice.stages(k), 1, forced->split_k));
  }
  return TileChoice(choice);
}

}  // namespace

void require_below(const char* op, const char* name, int64_t value, int bits) {
  if (value < int64_t{1} << bits) return;
  throw ValueError(text(op, ": ", name, " must be less than 2^", bits, " on a GPU, got ", value));
}

int64_t rows_per_round(const Shape& shape, int terms) {
  const auto [m, n, k] = shape;
  const int64_t token_bytes = std::max((2 * k) + 1, terms > 1 ? 4 * n : 0);
  const int64_t most =
      std::clamp<int64_t>(round_bytes / (token_bytes * terms), 1024, max_round_rows);
  const int64_t rounds = std::max<int64_t>(ceil_div(m, most), 1);
  return std::min(m, round_up(ceil_div(m, rounds), max_tile_tokens));
}

TileChoice choose_tile(const char* op, const Workload& work, bool allows_hopper, bool may_fold,
                       const cuda::Gpu& gpu, const std::optional<ForcedTile>& forced) {
  if (allows_hopper && suits_hopper(work, gpu)) {
    return overridden(choose_hopper(work, may_fold, gpu), forced, work.k);
  }
  return overridden(choose_portable(op, work, gpu), forced, work.k);
}

int64_t pack_room(const cuda::Gpu& gpu) {
  return gpu.multiprocessors * cuda::resident_blocks(gpu, {.threads = pack_threads}, pack_bound);
}

// The pass has only one wave of blocks, so that the matrix kernel can start beside it.
cuda::Launch pack_launch(int64_t k, int64_t tokens, int64_t room) {
  if (k == 0) return {};
  const int64_t groups = ceil_div(k, chunk_size * pack_chunks);
  const int64_t at_once = std::clamp<int64_t>(room / groups, 1, tokens);
  return {"pack", groups * at_once, pack_threads};
}

CudaMatmulPlan::Launches CudaMatmulPlan::launches(int64_t rows) const {
  const int64_t n = product.shape.n;
  const int64_t tokens = rows * product.terms;
  const int64_t tiles = ceil_div(n, choice.rows()) * ceil_div(tokens, choice.tokens());
  Launches result{.fold = {},
                  .pack = {},
                  .multiply = {},
                  .combine = per_thread("combine", combines() ? rows * n : 0)};
  if (tiles == 0) return result;

  if (folded()) {
    const int64_t warps = n + (tokens * ceil_div(chunks(), fold_chunks));
    result.fold = per_thread("fold", warps * warp_size, pack_threads);
  }
  result.pack = pack_launch(product.shape.k, tokens, pack_room);
  result.multiply = choice.launch(tiles);
  result.pack.overlaps = result.multiply.overlaps;
  return result;
}

cuda::PlanSummary CudaMatmulPlan::summary() const {
  const auto [fold, pack, multiply, combine] = launches(round_rows);
  cuda::PlanSummary result{matmul_name,
                           {text("a tile is ", choice.tokens(), " rows of a by ", choice.rows(),
                                 " of b, visited in strips ", "of 8 along a; K is ",
                                 counted(choice.stages(product.shape.k), "stage"), " in ",
                                 counted(choice.split_k(), "part"))},
                           {fold, pack, multiply, combine}};
  if (round_rows < product.shape.m) {
    result.notes.push_back(text("the launches repeat for every ", round_rows, " rows of a"));
  }
  return result;
}

CudaMatmulPlan make_cuda_matmul_plan(const CudaProduct& product, const cuda::Gpu& gpu,
                                     std::optional<ForcedTile> forced) {
  require_below(matmul_name, "K", product.shape.k, depth_bits);
  const int64_t rows = rows_per_round(product.shape, product.terms);
  const int64_t tokens = rows * product.terms;
  const Workload work{product.format, product.shape.n, product.shape.k, tokens, tokens};
  return {.product = product,
          .choice = choose_tile(matmul_name, work, product.allows_hopper(), product.may_fold, gpu,
                                forced),
          .pack_room = pack_room(gpu),
          .round_rows = rows};
}

}  // namespace tilewright::mx::on_cuda
