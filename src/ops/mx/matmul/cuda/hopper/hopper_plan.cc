// Chooses the Hopper tier's tile and split-K, by estimating the time of each.
#include "ops/mx/matmul/cuda/hopper/hopper_plan.h"

#include <algorithm>
#include <limits>

namespace tilewright::mx::on_cuda {
namespace {

/// Up to 64 tokens, the exact route is faster. K is limited because FP8 tensor cores sum with less
/// precision, so their error grows with K.
bool gains_from_folding(const Workload& work) { return work.tokens > 64 && work.k <= 1 << 15; }

/// Estimates the cycles of the busiest multiprocessor, with constants fitted on an H100. The time
/// for device memory is left out, since it is the same for all plans.
double cycles_of(const HopperChoice& choice, const Workload& work, const cuda::Gpu& gpu) {
  constexpr double epilogue_bytes_per_cycle = 24;
  constexpr double restart = 4000;
  const HopperTile& tile = choice.shape();

  // One chunk of 64 rows takes the longer of the tensor cores' time and the decoding's, plus a part
  // of the shorter.
  const double tensor = tile.tokens * (tile.folded ? 2 : 4);
  const double decode = tile.folded ? 160 : 230;
  const double chunk = std::max(tensor, decode) + (0.4 * std::min(tensor, decode));
  const double main_loop = static_cast<double>(ceil_div(choice.stages(work.k), choice.split_k)) *
                           chunk * tile.chunks * tile.row_groups;
  const double epilogue =
      (tile.rows() * tile.tokens * (choice.split_k > 1 ? 4 : 2) / epilogue_bytes_per_cycle) +
      (choice.split_k > 1 ? 500 : 0);

  const int64_t tiles = work.tiles(tile.rows(), tile.tokens);
  const auto waves =
      static_cast<double>(ceil_div(tiles, gpu.clusters[static_cast<std::size_t>(choice.split_k)]));
  const bool persistent = choice.split_k == 1 && tile.k_groups == 1;
  return (waves * (main_loop + epilogue)) + ((persistent ? 1 : waves) * restart);
}

}  // namespace

// A block that adds up parts of K overwrites its stages to do so, and can take only one tile. Other
// blocks are persistent, and loop over tiles.
cuda::Launch HopperChoice::launch(int64_t tiles) const {
  const bool reduces = split_k > 1 || shape().k_groups > 1;
  return {.kernel = shape().folded ? "wgmma_fp8" : "wgmma",
          .blocks = reduces ? tiles * split_k : std::min(tiles, multiprocessors),
          .threads = shape().threads(),
          .shared_bytes = std::max(shape().shared_bytes(), exact_shape().shared_bytes()),
          .cluster = split_k,
          .overlaps = true};
}

// The bounds on k and n keep tile counts and the copy engine's coordinates within 32 bits.
bool suits_hopper(const Workload& work, const cuda::Gpu& gpu) {
  return gpu.tier == cuda::Tier::hopper && gpu.shared_memory >= 227 << 10 &&
         work.format == hopper_weights && work.k % run_size == 0 && work.k > 0 &&
         work.k <= 1 << 24 && work.n <= 1 << 22;
}

HopperChoice choose_hopper(const Workload& work, bool may_fold, const cuda::Gpu& gpu) {
  const bool folds = may_fold && gains_from_folding(work);
  HopperChoice best{.multiprocessors = gpu.multiprocessors};
  double least = std::numeric_limits<double>::infinity();
  for (HopperChoice trial = best; trial.tile < std::ssize(hopper_tiles); ++trial.tile) {
    if (trial.shape().folded != folds) continue;
    const int64_t max_split_k = std::min<int64_t>(cuda::max_cluster, trial.stages(work.k));
    for (trial.split_k = 1; trial.split_k <= max_split_k; ++trial.split_k) {
      if (gpu.clusters[static_cast<std::size_t>(trial.split_k)] == 0) break;
      const double cycles = cycles_of(trial, work, gpu);
      if (cycles >= least) continue;
      least = cycles;
      best = trial;
    }
  }
  return best;
}

}  // namespace tilewright::mx::on_cuda
