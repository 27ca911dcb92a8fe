// The interface of the CPU kernels of softmax_grad_front and softmax_grad. The *front* is the sum z
// of dy * y along an axis, and the *gradient* is y * (dy - z).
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

/// The summed axis, for the `columns` kernel. Strides count elements.
struct SummedAxis {
  int64_t length;
  int64_t group;  ///< See `group_rows`.
  int64_t dy_stride;
  int64_t y_stride;
  int64_t out_stride;
};

struct Kernels {
  /// Adds the tile's part of each row's sum to `sums`. The tile must begin at the start of a chunk.
  void (*add_sums)(const Operands& operands, Tile tile, double* sums);

  /// Writes the tile's part of the gradient, given the sum of each of its rows.
  void (*gradient)(const Operands& operands, Tile tile, const double* sums);

  /// Sums whole rows and writes their gradient.
  void (*long_rows)(const Operands& operands, Tile tile);

  /// Does the same for rows that are no longer than one chunk.
  void (*short_rows)(const Operands& operands, Tile tile);

  /// Computes either result along an axis that is not the last, for a tile of [outer, inner].
  void (*columns)(const Operands& operands, SummedAxis axis, Result result, Tile tile);
};

}  // namespace tilewright::softmax::on_cpu
