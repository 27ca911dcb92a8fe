// Chooses the tile, the split of N and the rounds of the backward product on a GPU.
#include "ops/mx/matmul/cuda/backward_plan.h"

#include <algorithm>
#include <limits>

#include "cuda/residency.h"
#include "ops/mx/matmul/cuda/grouped_cuda_plan.h"

namespace tilewright::mx::on_cuda {
namespace {

constexpr int max_parts = 64;

/// Whether the gradient needs the first pass however it is aligned.
bool always_splits(const BackwardWork& work) { return work.terms > 1 || work.n % grad_unit != 0; }

/// Returns the bands in each of equal rounds, such that a round takes up to `round_bytes`.
int64_t bands_per_round(const BackwardWork& work, int64_t token_bytes) {
  const int64_t bands = std::max<int64_t>(work.bands, 1);
  if (token_bytes == 0) return bands;
  const int64_t most = std::max<int64_t>(round_bytes / (token_bytes * work.tile_tokens), 1);
  return ceil_div(bands, ceil_div(bands, most));
}

int64_t split_bytes_per_token(const BackwardWork& work) {
  return round_up(work.n, grad_unit) * work.terms * 2;
}

/// Returns the number of parts that finishes `tiles` tiles soonest, when `room` blocks run at once.
/// Time is estimated in stages. Each term must first fill the ring, and a part's sums go to memory
/// and back, which moves about as many bytes as four stages would have time to.
int64_t best_parts(int64_t tiles, int64_t stages, int terms, int64_t room) {
  constexpr int64_t filling = BackwardTile::stages - 1;
  constexpr int64_t adding = 4;
  constexpr int64_t max_waves = 4;  // Beyond this, an incomplete last wave costs little.
  const int64_t most = std::min({int64_t{max_parts}, stages, max_waves * room / tiles});
  int64_t best = 1;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t parts = 1; parts <= most; ++parts) {
    const int64_t block = ((ceil_div(stages, parts) + filling) * terms) + (parts > 1 ? adding : 0);
    const int64_t time = ceil_div(tiles * parts, room) * block;
    if (time >= least) continue;
    least = time;
    best = parts;
  }
  return best;
}

}  // namespace

// A group that outgrows its tile decodes its weights twice, so the tile leaves room for groups that
// are half as large again as the average.
Cut backward_cut(int64_t rows, int64_t groups, int64_t even_rows) {
  return cut_of(rows, groups, 1, backward_tile_for(std::min(even_rows * 3 / 2, rows)).tokens);
}

// The rows before the first group, and those after the last, have bands too.
Cut grouped_backward_cut(int64_t rows, int64_t groups) {
  require_below(grouped_backward_name, "M", rows, 36);
  require_below(grouped_backward_name, "E", groups, 30);
  return backward_cut(rows, groups + 2, ceil_div(rows, std::max<int64_t>(groups, 1)));
}

bool CudaBackwardPlan::splits_grad() const { return always_splits(work) || !work.grad_is_aligned; }

bool CudaBackwardPlan::adds_parts() const {
  return parts > 1 || work.k % result_unit != 0 || !work.out_is_aligned;
}

int64_t CudaBackwardPlan::term_elements() const {
  return splits_grad() ? round_bands * work.tile_tokens * round_up(work.n, grad_unit) : 0;
}

int64_t CudaBackwardPlan::part_elements() const {
  return adds_parts() ? round_bands * work.tile_tokens * round_up(work.k, result_unit) : 0;
}

CudaBackwardPlan::Launches CudaBackwardPlan::launches(int64_t bands) const {
  const int64_t slots = bands * work.tile_tokens;
  return {
      .split = {"split_terms", splits_grad() ? slots * split_blocks_across() : 0,
                backward_pass_threads},
      .multiply = {.kernel = "multiply_by_weights",
                   .blocks = bands * parts * tiles_across(),
                   .threads = BackwardTile::threads,
                   .shared_bytes = backward_tile_for(work.tile_tokens).shared_bytes(work.format)},
      .add = {"add_parts", adds_parts() ? slots * add_blocks_across() : 0, backward_pass_threads}};
}

int CudaBackwardPlan::resident(const cuda::Gpu& gpu) const {
  return cuda::resident_blocks(gpu, launches(1).multiply,
                               backward_tile_for(work.tile_tokens).bound);
}

CudaBackwardPlan make_cuda_backward_plan(const char* op, const BackwardWork& work,
                                         const cuda::Gpu& gpu,
                                         const std::optional<ForcedTile>& forced) {
  require_below(op, "N", work.n, 36);  // Stages are counted in 32 bits.
  CudaBackwardPlan plan{.work = work};

  // Only the rounds that the shape and dtype call for may bear on the parts.
  const int64_t bands =
      bands_per_round(work, always_splits(work) ? split_bytes_per_token(work) : 0);
  const int64_t tiles = std::max<int64_t>(bands * plan.tiles_across(), 1);
  const int64_t stages = std::max<int64_t>(ceil_div(work.n, BackwardTile::depth), 1);
  const int64_t room = gpu.multiprocessors * plan.resident(gpu);
  const int64_t parts = forced ? forced->split_k : best_parts(tiles, stages, work.terms, room);
  plan.part_stages = static_cast<int>(ceil_div(stages, parts));
  plan.parts = static_cast<int>(ceil_div(stages, plan.part_stages));

  plan.round_bands = bands_per_round(
      work, std::max(plan.splits_grad() ? split_bytes_per_token(work) : 0,
                     plan.adds_parts() ? round_up(work.k, result_unit) * plan.parts * 4 : 0));
  if (forced) {
    plan.round_bands = std::min(plan.round_bands, ceil_div(forced->round_rows, work.tile_tokens));
  }
  return plan;
}

}  // namespace tilewright::mx::on_cuda
