// How the CPU cuts one product into tiles, forward or backward.
//
// Here a product is [m, k] activations times weights, which gives an [m, n] result. So in a
// backward product the activations are the incoming gradient, and n and k have changed places.
#pragma once

#include "core/row_plan.h"
#include "ops/mx/matmul/matmul.h"

namespace tilewright::mx {

/// Activations are packed into words. A word holds one float32, two bfloat16 or four bytes.
using Word = std::uint32_t;

/// What an engine tells the plan about itself.
struct Geometry {
  const char* name;

  /// The largest tile that is worth making, and the depth that the engine takes at a time.
  int64_t max_rows;
  int64_t max_cols;
  int64_t max_depth;

  /// The engine computes whole multiples of this many rows and columns, so buffers need room for
  /// them.
  int64_t row_granule;
  int64_t col_granule;

  /// A row of activations is packed `step` elements at a time, and each step takes `step_words`
  /// words.
  int64_t step;
  int64_t step_words;

  /// This many rows are packed side by side in a panel, as [word][row].
  int64_t panel_rows = 1;

  /// How many bfloat16 terms add up to an activation, if the engine splits them.
  int terms = 1;

  /// Whether sums are laid out as [column][row], which spares a forward engine from transposing the
  /// weights.
  bool transposed = false;

  /// The bytes of one decoded weight, if the engine decodes a whole tile's weights before it
  /// multiplies. Otherwise it is zero.
  int64_t decoded_bytes = 0;

  /// Whether a packed row is just its values in bfloat16, so that such a row needs no packing.
  bool packs_plain_bfloat16 = false;

  int64_t words_for(int64_t depth) const { return ceil_div(depth, step) * step_words; }
};

/// A unit is a tile of the result. One worker sums the tile over all of k, in float32 and `depth`
/// elements at a time, so workers never share a sum.
struct MatmulPlan {
  Geometry geometry;
  Shape shape;
  int64_t tile_rows;
  int64_t tile_cols;  ///< The width of the widest tile. Others may be one granule narrower.
  int64_t depth;
  int64_t tiles_across = 0;
  Split split = {};

  /// Floats from one line of sums to the next. Lines are padded where they would otherwise fall
  /// into the same cache sets.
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

/// The least fast memory with which a plan need not shrink the engine's depth. The depth decides
/// how sums are grouped, so a CPU always plans with at least this much, and results do not depend
/// on its cache.
int64_t room_for_whole_depth(const Shape& shape, const Geometry& geometry);

MatmulPlan make_matmul_plan(const Shape& shape, const Geometry& geometry, const Hardware& hardware);

/// The memory traffic that would take as long as a product of this shape.
int64_t equivalent_bytes(const Shape& shape);

}  // namespace tilewright::mx
