// A tensor as a numbered list of rows, in a form that a kernel can take as an argument.
#pragma once

#include "cuda/divisor.h"
#include "tilewright/tensor.h"

namespace tilewright::cuda {

struct Rows {
  Rows() = default;

  /// The first `axes` axes number the rows, in row-major order.
  Rows(const TensorView& view, int axes);

  /// Whether one stride leads from every row to the next.
  bool is_linear() const { return inner_axes == 0; }

  /// Whether every row starts at a multiple of `bytes`.
  bool is_aligned(int64_t bytes = vector_bytes) const;

  struct Axis {
    Divisor extent;
    int64_t stride;
  };

  // Strides are in bytes.
  char* base = nullptr;
  int64_t stride = 0;  ///< Of the outermost axis.
  int inner_axes = 0;
  Axis inner[Dims::max_rank - 1] = {};  ///< Innermost first.
};

}  // namespace tilewright::cuda
