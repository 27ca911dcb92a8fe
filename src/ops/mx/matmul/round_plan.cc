// Cuts a product's groups into rounds and bands, and plans the tiles of each band.
#include "ops/mx/matmul/round_plan.h"

#include "test_switches.h"

namespace tilewright::mx {

int64_t round_rows(int64_t length) {
  constexpr int64_t tallest_tile = 256;
  // How many floats a round may take in each temporary buffer.
  const int64_t floats = test_switches::short_rounds ? 0 : 4 << 20;
  return std::max(round_down(floats / std::max<int64_t>(length, 64), tallest_tile), tallest_tile);
}

std::vector<Round> make_rounds(std::span<const int64_t> offsets, int64_t max_rows) {
  std::vector<Round> rounds;
  for (std::size_t group = 0; group + 1 < offsets.size(); ++group) {
    const int64_t end = offsets[group + 1];
    for (int64_t row = offsets[group]; row < end;) {
      // A long group is cut evenly, so that its last band is not left with a few rows.
      const int64_t rest = end - row;
      const int64_t height =
          std::min({round_up(ceil_div(rest, ceil_div(rest, max_rows)), 32), rest, max_rows});
      if (rounds.empty() || rounds.back().rows.size() + height > max_rows) {
        rounds.push_back({{row, row}, {}});
      }
      Round& round = rounds.back();
      round.bands.push_back(
          {static_cast<int64_t>(group), {round.rows.size(), round.rows.size() + height}});
      round.rows.end = row += height;
    }
  }
  return rounds;
}

RoundPlan::BandTile RoundPlan::tile(int64_t unit) const {
  const auto band = static_cast<std::size_t>(std::ranges::upper_bound(first_units, unit) -
                                             first_units.begin() - 1);
  return {band, bands[band].tile(unit - first_units[band])};
}

RoundPlan make_round_plan(const Round& round, int64_t n, int64_t k,
                          std::span<const Geometry> geometries, const Hardware& hardware) {
  // Bands of unequal height have tiles of unequal cost, so each worker needs several tiles to even
  // out the load. Each band gets a number of tiles in proportion to its cost.
  constexpr double tiles_per_worker = 8;
  const double tiles =
      static_cast<double>(hardware.workers) * (round.bands.size() > 1 ? tiles_per_worker : 1);
  const auto total = static_cast<double>(std::max<int64_t>(equivalent_bytes(round, n, k), 1));

  RoundPlan plan;
  plan.bands.reserve(round.bands.size());
  int64_t units = 0;
  for (std::size_t band = 0; band < round.bands.size(); ++band) {
    const Shape shape{round.bands[band].rows.size(), n, k};
    const double share = static_cast<double>(equivalent_bytes(shape)) / total;
    const Hardware own{
        std::max<int64_t>(std::llround(tiles * share), 1),
        std::max(hardware.fast_memory, room_for_whole_depth(shape, geometries[band]))};
    plan.first_units.push_back(units);
    units += plan.bands.emplace_back(make_matmul_plan(shape, geometries[band], own)).split.units;
  }
  plan.split = Split(units, hardware.workers);
  return plan;
}

int64_t equivalent_bytes(const Round& round, int64_t n, int64_t k) {
  int64_t bytes = 0;
  for (const Band& band : round.bands) {
    bytes = std::min(bytes + equivalent_bytes({band.rows.size(), n, k}), max_elements);
  }
  return bytes;
}

}  // namespace tilewright::mx
