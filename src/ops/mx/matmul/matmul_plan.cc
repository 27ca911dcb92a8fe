#include "ops/mx/matmul/matmul_plan.h"

#include "ops/mx/matmul/backward.h"

namespace tilewright::mx {
namespace {

using Path = MatmulPlan::Path;

/// Memory is faster on long runs of a row, so it is what 128 KiB of activations allow, or 4096.
int64_t few_rows_depth(int64_t m) {
  return std::clamp<int64_t>(round_down(32768 / std::max<int64_t>(m, 1), 4096), 4096, 16384);
}

/// Activations and sums as float32, and one panel of weights: decoded, or as stored.
int64_t footprint(const MatmulPlan& plan) {
  const int64_t panel = (plan.path == Path::blocked ? MatmulPlan::col_granule * 4 : 4) * plan.depth;
  return (plan.tile_rows * (plan.depth + plan.tile_cols) * bytes_of<float>)+panel;
}

/// Halves one side of the tile, unless it is as small as it gets. The depth goes last: it decides
/// how sums are grouped, and a CPU is always given room for all of it.
bool shrink(MatmulPlan& plan) {
  const auto halve = [](int64_t& side, int64_t granule) {
    if (side <= granule) return false;
    side = round_up(side / 2, granule);
    return true;
  };
  const bool rows_first = plan.tile_rows >= plan.tile_cols / 2;
  return (rows_first && halve(plan.tile_rows, MatmulPlan::row_granule)) ||
         halve(plan.tile_cols, MatmulPlan::col_granule) ||
         halve(plan.tile_rows, MatmulPlan::row_granule) ||
         halve(plan.depth, MatmulPlan::depth_granule);
}

}  // namespace

int64_t band_height(int64_t rows) {
  return round_up(ceil_div(rows, ceil_div(rows, 128)), MatmulPlan::row_granule);
}

MatmulPlan make_matmul_plan(const Shape& shape, MXFormat weights, const Hardware& hardware) {
  const bool few_rows = shape.m <= MatmulPlan::max_few_rows(weights);
  MatmulPlan plan{
      .path = few_rows ? Path::few_rows : Path::blocked,
      .shape = shape,
      .tile_rows = few_rows ? std::max<int64_t>(shape.m, 1) : band_height(shape.m),
      .tile_cols =
          std::min<int64_t>(192, round_up(std::max<int64_t>(shape.n, 1), MatmulPlan::col_granule)),
      .depth = std::clamp(round_up(shape.k, block_size), block_size,
                          few_rows ? few_rows_depth(shape.m) : MatmulPlan::max_blocked_depth),
      .split = {},
  };
  while (footprint(plan) > hardware.fast_memory && shrink(plan)) continue;
  hardware.require(matmul_name, footprint(plan));
  if (shape.m == 0 || shape.n == 0) return plan;

  // Narrow the tiles until every worker has the same number of them.
  const int64_t granules = ceil_div(shape.n, MatmulPlan::col_granule);
  const int64_t tiles_down = ceil_div(shape.m, plan.tile_rows);
  const int64_t fewest = tiles_down * ceil_div(shape.n, plan.tile_cols);
  plan.tiles_across = std::min(granules, ceil_div(round_up(fewest, hardware.workers), tiles_down));
  plan.tile_cols = ceil_div(granules, plan.tiles_across) * MatmulPlan::col_granule;
  plan.tile_bytes = footprint(plan);
  plan.split = Split(tiles_down * plan.tiles_across, hardware.workers);
  return plan;
}

Tile MatmulPlan::tile(int64_t unit) const {
  // The wider tiles are spread out, so that no worker gets them all.
  const int64_t granules = ceil_div(shape.n, col_granule);
  const auto edge = [&](int64_t across) {
    const auto granule =
        static_cast<int64_t>(static_cast<__int128_t>(across) * granules / tiles_across);
    return std::min(granule * col_granule, shape.n);
  };
  const int64_t across = unit % tiles_across;
  return {nth_part(unit / tiles_across, tile_rows, shape.m), {edge(across), edge(across + 1)}};
}

PlanSummary MatmulPlan::summary() const {
  PlanSummary result{
      .op = matmul_name,
      .unit = "tile",
      .split = split,
      .tile = text(tile_rows, " x ", tile_cols, " x ", depth, " (M x N x K)"),
      .tile_bytes = tile_bytes,
      .notes = {path == Path::few_rows ? "path: few rows, with weights decoded in registers"
                                       : "path: blocked, with weights decoded a panel at a time",
                text("order: along N, ", counted(tiles_across, "tile"),
                     " for the same rows of a, then along M")},
  };
  for (int64_t worker = 0; worker < split.workers; ++worker) {
    const Range share = split.share(worker);
    const Tile first = tile(share.begin);
    const Tile last = tile(share.end - 1);
    result.shares.push_back(text(counted(share.size(), "tile"), ", from row ", first.rows.begin,
                                 " column ", first.cols.begin, " to row ", last.rows.end - 1,
                                 " column ", last.cols.end - 1));
  }
  return result;
}

int64_t equivalent_bytes(const Shape& shape) {
  const double bytes = static_cast<double>(shape.n) * static_cast<double>(shape.k + 16) *
                       (1 + (static_cast<double>(shape.m) / MatmulPlan::rows_worth_a_read));
  return static_cast<int64_t>(std::min(bytes, static_cast<double>(max_elements)));
}

Tile BackwardPlan::tile(int64_t unit) const {
  const int64_t across = ceil_div(shape.k, tile_cols);
  return {nth_part(unit / across, tile_rows, shape.m), nth_part(unit % across, tile_cols, shape.k)};
}

BackwardPlan make_backward_plan(const Shape& shape, const Hardware& hardware) {
  constexpr int64_t row_granule = 12;  // a multiple of the register tile of every instruction set
  BackwardPlan plan{.shape = shape, .tile_rows = 16 * row_granule, .tile_cols = 256, .split = {}};
  const auto fits = [&] { return plan.tile_floats() * bytes_of<float> <= hardware.fast_memory; };
  const auto units = [&] {
    return ceil_div(shape.m, plan.tile_rows) * ceil_div(shape.k, plan.tile_cols);
  };

  // Narrow tiles only widen the gradient more often; short ones decode the weights more often.
  plan.tile_rows = std::min(plan.tile_rows, round_up(std::max<int64_t>(shape.m, 1), row_granule));
  while (plan.tile_cols > block_size && (!fits() || units() < 2 * hardware.workers)) {
    plan.tile_cols /= 2;
  }
  while (plan.tile_rows > row_granule && !fits()) plan.tile_rows -= row_granule;
  hardware.require(backward_name, plan.tile_floats() * bytes_of<float>);

  const int64_t tiles_down = std::max<int64_t>(ceil_div(shape.m, plan.tile_rows), 1);
  plan.tile_rows = round_up(std::max<int64_t>(ceil_div(shape.m, tiles_down), 1), row_granule);
  plan.split = Split(units(), hardware.workers);
  return plan;
}

}  // namespace tilewright::mx
