// The CPU's plans for products with a matrix for each group of rows.
#pragma once

#include <span>
#include <vector>

#include "ops/mx/matmul/matmul_plan.h"

namespace tilewright::mx {

/// Rows of one group, few enough for one tile.
struct Band {
  int64_t group;
  Range rows;  ///< Counted from the first of its wave.
};

/// Consecutive rows that go through every step before the next ones start, which bounds the memory
/// for what lies between the steps.
struct Wave {
  static constexpr int64_t max_rows = 1024;

  Range rows;
  std::vector<Band> bands;
};

/// Group e is rows offsets[e] to offsets[e + 1] - 1. Hardware has no say here, since the height of
/// a band decides how its sums are grouped.
std::vector<Wave> make_waves(std::span<const int64_t> offsets);

/// A unit is some columns of a band. A tall band has narrower units, so that all cost about the
/// same.
template <class BandPlan>
struct WavePlan {
  struct Units {
    int64_t first;
    int64_t width;
  };

  int64_t cols = 0;
  std::vector<BandPlan> bands;  ///< Each as a product of its own, for the size of its tiles.
  std::vector<Units> units;     ///< Of each band.
  Split split;

  /// Calls `visit(band, tile)`, with rows counted from the first of the band.
  template <class Visit>
  void for_each_tile(int64_t unit, Visit visit) const {
    const auto band = static_cast<std::size_t>(
        std::ranges::upper_bound(units, unit, {}, &Units::first) - units.begin() - 1);
    const BandPlan& plan = bands[band];
    const Range own = nth_part(unit - units[band].first, units[band].width, cols);
    for (int64_t down = 0; down * plan.tile_rows < plan.shape.m; ++down) {
      for (int64_t col = own.begin; col < own.end; col += plan.tile_cols) {
        visit(band, Tile{nth_part(down, plan.tile_rows, plan.shape.m),
                         {col, std::min(col + plan.tile_cols, own.end)}});
      }
    }
  }
};

/// Each group's matrix is [n, k].
WavePlan<MatmulPlan> make_grouped_plan(const Wave& wave, int64_t n, int64_t k, MXFormat weights,
                                       const Hardware& hardware);
WavePlan<BackwardPlan> make_grouped_backward_plan(const Wave& wave, int64_t n, int64_t k,
                                                  const Hardware& hardware);

/// The memory traffic that would take as long as the wave's products.
int64_t equivalent_bytes(const Wave& wave, int64_t n, int64_t k);

}  // namespace tilewright::mx
