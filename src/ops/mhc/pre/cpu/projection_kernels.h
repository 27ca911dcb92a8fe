// The interface of the CPU's vector kernel for mhc_pre's projection, weight * flat(x). pre_plan.h
// defines blocks and pieces.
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
  /// The rows to prefetch: those of x or, in mhc_post_pre, of the streams that x is made from.
  Rows upcoming;
  int64_t upcoming_stride;
  const float* weight;
  int64_t weight_stride;
};

/// A *strip* is this many columns of one stream. A block keeps one strip of each token in the L1
/// cache, as float32.
inline constexpr int64_t projection_strip = 256;

struct alignas(64) ProjectionBuffer {
  /// The spare cache line keeps rows from falling into one cache set.
  float x[max_block][projection_strip + 16];

  /// A vector of partial sums for each token and each mix. Mixes are padded to a register tile.
  float sums[max_block * round_up(max_mixes, 6) * 16];

  /// Room for the `totals` that the caller passes to `project`.
  double totals[max_block * (max_mixes + 1)];
};

struct ProjectionKernels {
  /// `tile` is one piece of one block. Each token has R + 1 `totals`. The kernel adds the piece's
  /// part of weight * flat(x) to the first R, and its sum of squares to the last.
  void (*project)(const ProjectionOperands& operands, Tile tile, ProjectionBuffer* buffer,
                  double* totals);
};

}  // namespace tilewright::mhc::on_cpu
