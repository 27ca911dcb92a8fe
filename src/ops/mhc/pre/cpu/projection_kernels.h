#pragma once

#include "core/row_plan.h"
#include "core/rows.h"
#include "ops/mhc/pre/pre_plan.h"

namespace tilewright::mhc::on_cpu {

struct ProjectionOperands {
  DType dtype;
  PreShape shape;
  Rows x;
  int64_t x_stride;  ///< Elements from one stream to the next.
  Rows upcoming;     ///< What the next piece will read first: x, or what a post step makes it from.
  int64_t upcoming_stride;
  const float* weight;
  int64_t weight_stride;
};

/// Columns of one stream that a block holds in the L1 cache, as float32.
inline constexpr int64_t projection_strip = 256;

struct alignas(64) ProjectionBuffer {
  float x[max_block][projection_strip + 16];  ///< The spare line keeps rows out of one set.

  /// A vector for each token and row of the weight, rounded up to a register tile.
  float sums[max_block * round_up(max_mixes, 6) * 16];

  double totals[max_block * (max_mixes + 1)];  ///< For the caller.
};

struct ProjectionKernels {
  /// A tile is a piece of a block. Adds its part of weight * flat(x), and then of the squares, to
  /// R + 1 `totals` for each token.
  void (*project)(const ProjectionOperands& operands, Tile tile, ProjectionBuffer* buffer,
                  double* totals);
};

}  // namespace tilewright::mhc::on_cpu
