// How the CPU takes the rows of a product in rounds, and deals out the tiles of a round. A plain
// product is one group of rows.
#pragma once

#include <span>
#include <vector>

#include "ops/mx/matmul/matmul_plan.h"

namespace tilewright::mx {

/// The rows of one group that a round holds.
struct Band {
  int64_t group;
  Range rows;  ///< These count from the round's first row.
};

/// Consecutive rows that go through every stage of an operator before the next rows start. This
/// bounds the memory for intermediate results.
struct Round {
  Range rows;
  std::vector<Band> bands;
};

/// The most rows in a round, if each has `length` floats in temporary memory.
int64_t round_rows(int64_t length);

/// Cuts the groups into rounds. Group e is rows offsets[e] to offsets[e + 1] - 1. The cut must not
/// depend on the hardware, because a band's height chooses its engine, and so decides how its sums
/// are grouped.
std::vector<Round> make_rounds(std::span<const int64_t> offsets, int64_t max_rows);

/// The plan of one round. Its units are the tiles of the first band, then of the second, and so on.
struct RoundPlan {
  std::vector<MatmulPlan> bands;
  std::vector<int64_t> first_units;
  Split split;

  struct BandTile {
    std::size_t band;
    Tile tile;  ///< Its rows count from the band's first row.
  };

  BandTile tile(int64_t unit) const;
};

/// The result has `n` columns, the depth is `k`, and there is a geometry for each band.
RoundPlan make_round_plan(const Round& round, int64_t n, int64_t k,
                          std::span<const Geometry> geometries, const Hardware& hardware);

/// The memory traffic that would take as long as the round's products.
int64_t equivalent_bytes(const Round& round, int64_t n, int64_t k);

}  // namespace tilewright::mx
