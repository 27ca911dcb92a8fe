// Chooses the size of a product's tiles on the CPU, and deals them out to the workers.
#include "ops/mx/matmul/matmul_plan.h"

namespace tilewright::mx {
namespace {

constexpr int64_t cache_line = 64;

/// Multiplying this many rows takes about as long as reading the weights.
constexpr double rows_worth_a_read = 4;

/// Every engine's step divides this.
constexpr int64_t depth_granule = 128;

/// Cuts `total` into the fewest equal parts of at most `most`, and returns their size. Both sizes
/// are rounded up to whole granules.
int64_t even_part(int64_t total, int64_t most, int64_t granule) {
  total = std::max<int64_t>(total, 1);
  return round_up(ceil_div(total, ceil_div(total, round_up(most, granule))), granule);
}

MatmulPlan with_largest_tile(const Shape& shape, const Geometry& geometry) {
  return {.geometry = geometry,
          .shape = shape,
          .tile_rows = even_part(shape.m, geometry.max_rows, geometry.row_granule),
          .tile_cols = even_part(shape.n, geometry.max_cols, geometry.col_granule),
          .depth = std::clamp(round_up(shape.k, geometry.step), geometry.step, geometry.max_depth)};
}

/// Halves one side of the tile, or returns false if no side can shrink. The depth shrinks last.
bool shrink(MatmulPlan& plan) {
  const auto halve = [](int64_t& side, int64_t granule) {
    if (side <= granule) return false;
    side = round_up(side / 2, granule);
    return true;
  };
  const bool rows_first = plan.tile_rows >= plan.tile_cols / 2;
  return (rows_first && halve(plan.tile_rows, plan.geometry.row_granule)) ||
         halve(plan.tile_cols, plan.geometry.col_granule) ||
         halve(plan.tile_rows, plan.geometry.row_granule) || halve(plan.depth, depth_granule);
}

}  // namespace

int64_t MatmulPlan::sums_stride() const {
  const int64_t line = geometry.transposed ? tile_rows : tile_cols;
  return line + (line % 32 == 0 ? cache_line / bytes_of<float> : 0);
}

int64_t MatmulPlan::decoded_bytes() const {
  if (geometry.decoded_bytes == 0) return 0;
  return tile_cols * ((depth * geometry.decoded_bytes) + cache_line);
}

int64_t MatmulPlan::tile_bytes() const {
  const int64_t words = (tile_rows * geometry.words_for(depth)) + sums_floats();
  return decoded_bytes() + (words * bytes_of<Word>);
}

int64_t room_for_whole_depth(const Shape& shape, const Geometry& geometry) {
  MatmulPlan plan = with_largest_tile(shape, geometry);
  plan.tile_rows = geometry.row_granule;
  plan.tile_cols = geometry.col_granule;
  return plan.tile_bytes();
}

MatmulPlan make_matmul_plan(const Shape& shape, const Geometry& geometry,
                            const Hardware& hardware) {
  MatmulPlan plan = with_largest_tile(shape, geometry);
  while (plan.tile_bytes() > hardware.fast_memory && shrink(plan)) continue;
  hardware.require(matmul_name, plan.tile_bytes());
  if (shape.m == 0 || shape.n == 0) return plan;

  // Narrow the tiles until every worker has the same number of them.
  const int64_t granules = ceil_div(shape.n, geometry.col_granule);
  const int64_t tiles_down = ceil_div(shape.m, plan.tile_rows);
  const int64_t fewest = tiles_down * ceil_div(shape.n, plan.tile_cols);
  plan.tiles_across = std::min(granules, ceil_div(round_up(fewest, hardware.workers), tiles_down));
  plan.tile_cols = ceil_div(granules, plan.tiles_across) * geometry.col_granule;
  plan.split = Split(tiles_down * plan.tiles_across, hardware.workers);
  return plan;
}

Tile MatmulPlan::tile(int64_t unit) const {
  // The wider tiles are spread out, so that no worker gets them all.
  const int64_t granules = ceil_div(shape.n, geometry.col_granule);
  const auto edge = [&](int64_t across) {
    const auto granule =
        static_cast<int64_t>(static_cast<__int128_t>(across) * granules / tiles_across);
    return std::min(granule * geometry.col_granule, shape.n);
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
      .tile_bytes = tile_bytes(),
      .notes = {text("engine: ", geometry.name),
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
                       (1 + (static_cast<double>(shape.m) / rows_worth_a_read));
  return static_cast<int64_t>(std::min(bytes, static_cast<double>(max_elements)));
}

}  // namespace tilewright::mx
