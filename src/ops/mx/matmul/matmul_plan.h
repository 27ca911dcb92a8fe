#pragma once

#include "core/row_plan.h"
#include "ops/mx/matmul/matmul.h"

namespace tilewright::mx {

/// A unit is a tile of the result. It takes all of K, `depth` at a time, so sums are never shared.
struct MatmulPlan {
  enum class Path : std::uint8_t {
    /// Weights are decoded in registers and meet each row of `a` there.
    few_rows,
    /// A panel of weights is decoded into the L1 cache and serves all the tile's rows.
    blocked,
  };

  /// That path decodes again for every few rows, which costs FP8 weights more.
  static constexpr int64_t max_few_rows(MXFormat weights) {
    return weights == MXFormat::e2m1 ? 20 : 12;
  }

  /// Multiplying so many rows of `a` takes about as long as reading the weights.
  static constexpr int64_t rows_worth_a_read = 4;
  static constexpr int64_t max_blocked_depth = 512;

  /// With this much fast memory, the depth depends on the shape alone.
  static constexpr int64_t room_for_any_depth = 352 << 10;

  // Multiples of the register tile of every instruction set.
  static constexpr int64_t row_granule = 32;
  static constexpr int64_t col_granule = 12;
  static constexpr int64_t depth_granule = 128;

  Path path = Path::few_rows;
  Shape shape{};
  int64_t tile_rows = 1;
  int64_t tile_cols = col_granule;  ///< At most; tiles differ by up to one granule.
  int64_t depth = block_size;
  int64_t tiles_across = 0;
  int64_t tile_bytes = 0;
  Split split;

  /// Results are read across this stride, so it avoids the powers of two that share cache sets.
  int64_t sums_stride() const { return tile_rows + (path == Path::blocked ? 16 : 0); }

  Tile tile(int64_t unit) const;

  PlanSummary summary() const;
};

/// Cuts `rows`, at least one, into even bands of whole granules that are no taller than a tile.
int64_t band_height(int64_t rows);

MatmulPlan make_matmul_plan(const Shape& shape, MXFormat weights, const Hardware& hardware);

/// The memory traffic that would take as long as a product of this shape.
int64_t equivalent_bytes(const Shape& shape);

/// A unit is a tile of the activations' gradient. It takes all of N, `depth` rows of the weights at
/// a time, which it decodes into fast memory.
struct BackwardPlan {
  static constexpr int64_t depth = 128;

  // A cache line between rows keeps them in different cache sets.
  static constexpr int64_t padding = 16;
  static constexpr int64_t grad_stride = depth + padding;

  Shape shape{};
  int64_t tile_rows = 1;
  int64_t tile_cols = block_size;
  Split split;

  int64_t stride() const { return tile_cols + padding; }

  /// The weights, the sums and the incoming gradient.
  int64_t tile_floats() const {
    return (depth * stride()) + (tile_rows * (stride() + grad_stride));
  }

  Tile tile(int64_t unit) const;
};

BackwardPlan make_backward_plan(const Shape& shape, const Hardware& hardware);

}  // namespace tilewright::mx
