#pragma once

#include "core/row_plan.h"
#include "core/rows.h"
#include "ops/softmax/softmax_grad.h"

namespace tilewright::softmax::on_cpu {

struct Operands {
  DType dtype;
  int64_t cols;
  Rows dy;
  Rows y;
  MutableRows out;
  bool streaming;
};

/// What `columns` needs beyond that: the summed axis, with its strides in elements.
struct SummedAxis {
  int64_t length;
  int64_t group;  ///< See `group_rows`.
  int64_t dy_stride;
  int64_t y_stride;
  int64_t out_stride;
};

struct Kernels {
  /// Adds the tile's part of each row's sum to `sums`. The tile starts at a chunk.
  void (*add_sums)(const Operands& operands, Tile tile, double* sums);

  void (*gradient)(const Operands& operands, Tile tile, const double* sums);

  /// Both of those, for whole rows.
  void (*long_rows)(const Operands& operands, Tile tile);

  /// The same, for rows of one chunk.
  void (*short_rows)(const Operands& operands, Tile tile);

  /// The whole job on a tile of [outer, inner].
  void (*columns)(const Operands& operands, SummedAxis axis, Result result, Tile tile);
};

}  // namespace tilewright::softmax::on_cpu
