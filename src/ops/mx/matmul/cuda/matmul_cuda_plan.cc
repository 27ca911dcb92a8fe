// Chooses the tier, the rounds, the tile and the split-K of mx_matmul on a GPU.
#include "ops/mx/matmul/cuda/matmul_cuda_plan.h"

#include <algorithm>
#include <limits>

#include "ops/mx/matmul/cuda/matmul_kernel_args.h"

namespace tilewright::mx::on_cuda {
namespace {

using cuda::per_thread;
using cuda::warp_size;

/// The bounds on k and n keep tile counts and the copy engine's coordinates within 32 bits.
bool suits_hopper(const CudaProduct& product, const cuda::Gpu& gpu) {
  const auto [m, n, k] = product.shape;
  return gpu.tier == cuda::Tier::hopper && product.format == hopper_weights &&
         !product.has_token_scales && product.weights_suit_tma && k % run_size == 0 && k > 0 &&
         k <= 1 << 24 && n <= 1 << 22 && gpu.shared_memory >= 227 << 10;
}

/// Up to 64 tokens, the exact route is faster. K is limited because FP8 tensor cores sum with less
/// precision, so their error grows with K.
bool should_fold(const CudaProduct& product) {
  return product.may_fold && product.shape.m > 64 && product.shape.k <= 1 << 15;
}

/// Estimates the cycles of the busiest multiprocessor, with constants fitted on an H100. The time
/// for device memory is left out, since it is the same for all plans.
double hopper_cycles(const CudaMatmulPlan& plan, const cuda::Gpu& gpu) {
  constexpr double epilogue_bytes_per_cycle = 24;
  constexpr double restart = 4000;
  const HopperTile& tile = plan.hopper_tile();

  // One chunk of 64 rows takes the longer of the tensor cores' time and the decoding's, plus a part
  // of the shorter.
  const double tensor = tile.tokens * (tile.folded ? 2 : 4);
  const double decode = tile.folded ? 160 : 230;
  const double chunk = std::max(tensor, decode) + (0.4 * std::min(tensor, decode));
  const double main_loop = static_cast<double>(ceil_div(plan.stages(), plan.split_k)) * chunk *
                           tile.chunks * tile.row_groups;
  const double epilogue =
      (tile.rows() * tile.tokens * (plan.split_k > 1 ? 4 : 2) / epilogue_bytes_per_cycle) +
      (plan.split_k > 1 ? 500 : 0);

  const int64_t tiles = ceil_div(plan.product.shape.n, tile.rows()) *
                        ceil_div(plan.round_rows * plan.product.terms, tile.tokens);
  const auto waves =
      static_cast<double>(ceil_div(tiles, gpu.clusters[static_cast<std::size_t>(plan.split_k)]));
  const bool persistent = plan.split_k == 1 && tile.k_groups == 1;
  return (waves * (main_loop + epilogue)) + ((persistent ? 1 : waves) * restart);
}

void choose_hopper_tile(CudaMatmulPlan& plan, const cuda::Gpu& gpu) {
  double least = std::numeric_limits<double>::infinity();
  CudaMatmulPlan trial = plan;
  for (trial.tile = 0; trial.tile < std::ssize(hopper_tiles); ++trial.tile) {
    if (trial.folded() != should_fold(plan.product)) continue;
    const int64_t max_split_k = std::min<int64_t>(cuda::max_cluster, trial.stages());
    for (trial.split_k = 1; trial.split_k <= max_split_k; ++trial.split_k) {
      if (gpu.clusters[static_cast<std::size_t>(trial.split_k)] == 0) break;
      const double cycles = hopper_cycles(trial, gpu);
      if (cycles >= least) continue;
      least = cycles;
      plan = trial;
    }
  }
}

void choose_portable_tile(CudaMatmulPlan& plan, const cuda::Gpu& gpu) {
  const Shape& shape = plan.product.shape;
  const int64_t tokens = plan.round_rows * plan.product.terms;
  plan.tile = portable_tile_for(matmul_name, tokens, gpu);
  const int64_t tiles = ceil_div(shape.n, plan.tile_rows()) * ceil_div(tokens, plan.tile_tokens());
  plan.split_k = portable_split_k(portable_tile(plan.tile), tiles, shape.k, gpu);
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

int portable_tile_for(const char* op, int64_t tokens, const cuda::Gpu& gpu) {
  const auto fits = [&](int tile) {
    return 2 * portable_tile(tile).stage_bytes() <= gpu.shared_memory;
  };
  if (!fits(0)) {
    throw ValueError(text(op, ": shared memory must hold one tile of ",
                          2 * portable_tile(0).stage_bytes(), " bytes, got ", gpu.shared_memory));
  }
  int tile = 0;
  while (tile + 1 < std::ssize(portable_tiles) && portable_tile(tile).tokens < tokens &&
         fits(tile + 1)) {
    ++tile;
  }
  return tile;
}

int portable_split_k(const PortableTile& tile, int64_t tiles, int64_t k, const cuda::Gpu& gpu) {
  const int64_t room = gpu.multiprocessors * tile.resident;
  const int64_t stages = ceil_div(k, chunk_size * tile.chunks());
  const int64_t max_split_k = std::clamp<int64_t>(stages / 2, 1, 16);
  return static_cast<int>(std::clamp<int64_t>(room / std::max<int64_t>(tiles, 1), 1, max_split_k));
}

cuda::Launch portable_launch(const PortableTile& tile, int64_t blocks) {
  return {.kernel = "mma",
          .blocks = blocks,
          .threads = PortableTile::warps * warp_size,
          .shared_bytes = 2 * int64_t{tile.stage_bytes()}};
}

// The pass has only one wave of blocks, so that the matrix kernel can start beside it.
cuda::Launch pack_launch(int64_t k, int64_t tokens, int64_t multiprocessors) {
  if (k == 0) return {};
  const int64_t groups = ceil_div(k, chunk_size * pack_chunks);
  const int64_t at_once = std::clamp<int64_t>(16 * multiprocessors / groups, 1, tokens);
  return {"pack", groups * at_once, pack_threads};
}

int CudaMatmulPlan::tile_tokens() const {
  return hopper ? hopper_tile().tokens : portable_tile(tile).tokens;
}

int CudaMatmulPlan::tile_rows() const {
  return hopper ? hopper_tile().rows() : portable_tile(tile).rows();
}

int64_t CudaMatmulPlan::stages() const {
  return ceil_div(chunks(), hopper ? hopper_tile().chunks : portable_tile(tile).chunks());
}

CudaMatmulPlan::Launches CudaMatmulPlan::launches(int64_t rows) const {
  const int64_t n = product.shape.n;
  const int64_t tokens = rows * product.terms;
  const int64_t tiles = ceil_div(n, tile_rows()) * ceil_div(tokens, tile_tokens());
  Launches result{.fold = {},
                  .pack = {},
                  .multiply = {},
                  .combine = per_thread("combine", combines() ? rows * n : 0)};
  if (tiles == 0) return result;

  if (folded()) {
    const int64_t warps = n + (tokens * ceil_div(chunks(), fold_chunks));
    result.fold = per_thread("fold", warps * warp_size, pack_threads);
  }
  result.pack = pack_launch(product.shape.k, tokens, multiprocessors);

  if (hopper) {
    // A block that adds up parts of K overwrites its stages to do so, and can take only one tile.
    // Other blocks are persistent, and loop over tiles.
    const bool reduces = split_k > 1 || hopper_tile().k_groups > 1;
    result.multiply = {
        .kernel = folded() ? "wgmma_fp8" : "wgmma",
        .blocks = reduces ? tiles * split_k : std::min(tiles, multiprocessors),
        .threads = hopper_tile().threads(),
        .shared_bytes = std::max(hopper_tile().shared_bytes(), exact_tile().shared_bytes()),
        .cluster = split_k,
        .overlaps = true};
    result.pack.overlaps = true;
  } else {
    result.multiply = portable_launch(portable_tile(tile), tiles * split_k);
  }
  return result;
}

cuda::PlanSummary CudaMatmulPlan::summary() const {
  const auto [fold, pack, multiply, combine] = launches(round_rows);
  cuda::PlanSummary result{
      matmul_name,
      {text("a tile is ", tile_tokens(), " rows of a by ", tile_rows(), " of b, visited in strips ",
            "of 8 along a; K is ", counted(stages(), "stage"), " in ", counted(split_k, "part"))},
      {fold, pack, multiply, combine}};
  if (round_rows < product.shape.m) {
    result.notes.push_back(text("the launches repeat for every ", round_rows, " rows of a"));
  }
  return result;
}

CudaMatmulPlan make_cuda_matmul_plan(const CudaProduct& product, const cuda::Gpu& gpu,
                                     std::optional<ForcedTile> forced) {
  require_below(matmul_name, "K", product.shape.k, depth_bits);
  CudaMatmulPlan plan{.product = product,
                      .hopper = suits_hopper(product, gpu),
                      .multiprocessors = gpu.multiprocessors,
                      .round_rows = rows_per_round(product.shape, product.terms)};
  if (forced) {
    plan.tile = forced->tile;
    plan.split_k = static_cast<int>(std::clamp<int64_t>(plan.stages(), 1, forced->split_k));
  } else {
    (plan.hopper ? choose_hopper_tile : choose_portable_tile)(plan, gpu);
  }
  return plan;
}

}  // namespace tilewright::mx::on_cuda
