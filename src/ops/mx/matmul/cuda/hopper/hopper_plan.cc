// Chooses the Hopper tier's tile and split-K, by estimating the time of each.
#include "ops/mx/matmul/cuda/hopper/hopper_plan.h"

#include <algorithm>
#include <limits>

namespace tilewright::mx::on_cuda {
namespace {

// Times are estimates in cycles. The constants were fitted to a prototype's dense products on an
// H100; those for promotion and for groups are reasoned, not measured. The time for device memory
// is left out, since it is the same for all plans.

/// The time to launch a block and fill its stages.
constexpr double restart = 4000;

/// Up to 64 tokens, the weights take longer to load than to multiply. K is limited because the
/// folding pass reads all of a token's scales again for each stretch of K.
bool can_gain_from_folding(const Workload& work) { return work.tokens > 64 && work.k <= 1 << 15; }

/// The time of one block's share of a tile, of which it multiplies `width` tokens.
double tile_cycles(const HopperChoice& choice, int64_t k, int64_t width) {
  constexpr double epilogue_bytes_per_cycle = 24;
  const HopperTile& tile = choice.shape();
  const auto tokens = static_cast<double>(width);

  // One chunk of 64 rows takes the longer of the tensor cores' time and the threads', plus a part
  // of the shorter. The threads decode, and in a folded tile promote each of their sums once a
  // stage.
  const double tensor = tokens * (tile.folded ? 2 : 4);
  const double threads = tile.folded ? 160 + (tokens / 2 / tile.chunks) : 230;
  const double chunk = std::max(tensor, threads) + (0.4 * std::min(tensor, threads));
  const double main_loop = static_cast<double>(ceil_div(choice.stages(k), choice.split_k)) * chunk *
                           tile.chunks * tile.row_groups;
  const double epilogue =
      (tile.rows() * tokens * (choice.split_k > 1 ? 4 : 2) / epilogue_bytes_per_cycle) +
      (choice.split_k > 1 ? 500 : 0);
  return main_loop + epilogue;
}

/// The time of the busiest multiprocessor. We take a third of the groups to be as large as is
/// likely, and a third to be smaller by as much. A dense product is costed at its tiles' full
/// width, which is how the constants were fitted.
double cycles_of(const HopperChoice& choice, const Workload& work, const cuda::Gpu& gpu) {
  const HopperTile& tile = choice.shape();
  const int64_t width_step = work.groups > 1 ? tile.width_step() : tile.tokens;
  const auto band_cycles = [&](int64_t tokens) {
    return tile_cycles(choice, work.k,
                       round_up(std::min<int64_t>(tokens, tile.tokens), width_step));
  };

  int64_t bands = 0;
  double all_bands = 0;
  for (const int64_t size : {(2 * work.tokens) - work.most_tokens, work.tokens, work.most_tokens}) {
    const int64_t full_bands = std::max<int64_t>(size - 1, 0) / tile.tokens;
    bands += full_bands + 1;
    all_bands += (static_cast<double>(full_bands) * band_cycles(tile.tokens)) +
                 band_cycles(size - (full_bands * tile.tokens));
  }
  const auto waves_of = [&](int64_t count) {
    const int64_t tiles = count * work.matrices * ceil_div(work.n, tile.rows());
    return static_cast<double>(
        ceil_div(tiles, gpu.clusters[static_cast<std::size_t>(choice.split_k)]));
  };
  const double waves = waves_of(ceil_div(work.groups * bands, 3));

  // The last wave lasts as long as its largest tile. Folding takes a launch more.
  const double busy = ((waves - 1) * all_bands / static_cast<double>(bands)) +
                      band_cycles(work.most_tokens) + (tile.folded ? restart : 0);
  if (choice.is_persistent()) return busy + restart;

  // Each spare band then has blocks of its own, which start but fill no stages.
  const double all_waves = waves_of(work.room_for_groups + (work.room_for_tokens / tile.tokens));
  return busy + (waves * restart) + (std::max(all_waves - waves, 0.0) * restart / 2);
}

}  // namespace

cuda::Launch HopperChoice::launch(int64_t tiles) const {
  return {.kernel = shape().folded ? "wgmma_fp8" : "wgmma",
          .blocks = is_persistent() ? std::min(tiles, multiprocessors) : tiles * split_k,
          .threads = shape().threads(),
          .shared_bytes = std::max(shape().shared_bytes(), exact_shape().shared_bytes()),
          .cluster = split_k,
          .overlaps = true};
}

// The bounds on k and n keep tile counts and the copy engine's coordinates within 32 bits.
bool suits_hopper(const Workload& work, const cuda::Gpu& gpu) {
  return gpu.tier == cuda::Tier::hopper && gpu.shared_memory >= 227 << 10 &&
         std::ranges::count(hopper_tiles, work.format, &HopperTile::format) > 0 &&
         work.k % run_size == 0 && work.k > 0 && work.k <= 1 << 24 && work.n <= 1 << 22;
}

// Folded tiles compete with the exact ones, so that `fast` is taken only where it should be faster.
HopperChoice choose_hopper(const Workload& work, bool may_fold, const cuda::Gpu& gpu) {
  const bool tries_folding = may_fold && can_gain_from_folding(work);
  HopperChoice best{.multiprocessors = gpu.multiprocessors};
  double least = std::numeric_limits<double>::infinity();
  for (HopperChoice trial = best; trial.tile < std::ssize(hopper_tiles); ++trial.tile) {
    if (trial.shape().format != work.format || (trial.shape().folded && !tries_folding)) continue;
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
