// How the CPU cuts one product into tiles, forward or backward.
//
// Here a product is [m, k] activations times weights, which gives an [m, n] result. So in a
// backward product the activations are the incoming gradient, and n and k have changed places.
#pragma once

#include "core/row_plan.h"
#include "ops/mx/matmul/matmul.h"

namespace tilewright::mx {

/// Activations are packed into words: a float32, two bfloat16 or four bytes.
using Word = std::uint32_t;

/// What an engine tells the plan about itself.
struct Geometry {
  const char* name;

  /// The largest tile that is worth making, and the depth that the engine takes at a time.
  int64_t max_rows;
  int64_t max_cols;
  int64_t max_depth;

  /// The engine computes whole multiples of these, so there is room for them in each buffer.
  int64_t row_granule;
  int64_t col_granule;

  /// A row of activations is packed a step at a time, into `step_words` for each step.
  int64_t step;
  int64_t step_words;

  /// So many rows are packed side by side, as [word][row].
  int64_t panel_rows = 1;

  /// How many bfloat16 terms add up to an activation, if the engine splits them.
  int terms = 1;

  /// Whether sums are [column][row]. A forward engine then needs to transpose no weights.
  bool transposed = false;

  /// What a decoded weight takes, if the engine decodes all of a tile's before it multiplies.
  int64_t decoded_bytes = 0;

  int64_t words_for(int64_t depth) const { return ceil_div(depth, step) * step_words; }
};

/// A unit is a tile of the result. It takes all of k, `depth` at a time, so sums are never shared.
struct MatmulPlan {
  Geometry geometry;
  Shape shape;
  int64_t tile_rows;
  int64_t tile_cols;  ///< At most; tiles differ by up to one granule.
  int64_t depth;
  int64_t tiles_across = 0;
  Split split = {};

  /// Floats from one line of sums to the next. It avoids the powers of two that share cache sets.
  int64_t sums_stride() const;
  int64_t sums_floats() const {
    return sums_stride() * (geometry.transposed ? tile_cols : tile_rows);
  }

  /// The memory for a tile's decoded weights, with room to pad each column by a cache line.
  int64_t decoded_bytes() const;

  /// What a tile keeps in fast memory: activations, sums and decoded weights.
  int64_t tile_bytes() const;

  Tile tile(int64_t unit) const;

  PlanSummary summary() const;
};

/// The fast memory with which a plan keeps the engine's whole depth. The depth decides how sums are
/// grouped, so a CPU always plans with at least this much.
int64_t room_for_whole_depth(const Shape& shape, const Geometry& geometry);

MatmulPlan make_matmul_plan(const Shape& shape, const Geometry& geometry, const Hardware& hardware);

/// The memory traffic that would take as long as a product of this shape.
int64_t equivalent_bytes(const Shape& shape);

}  // namespace tilewright::mx
