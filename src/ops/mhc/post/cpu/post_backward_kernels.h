// The interface of mhc_post_backward's CPU kernel. post_backward.h defines sources and weights.
#pragma once

#include "core/row_plan.h"
#include "core/rows.h"

namespace tilewright::mhc::on_cpu {

/// Each tensor has a row for each token.
struct PostBackwardOperands {
  DType dtype;
  int64_t streams;
  bool identity;
  bool streaming;
  Rows grad;
  Rows x;
  Rows h_res;
  Rows h_out;
  Rows h_post;
  MutableRows out_x;
  MutableRows out_h_out;
  int64_t grad_stride;  ///< Elements from one stream to the next.
  int64_t x_stride;
  int64_t out_x_stride;
};

struct PostBackwardKernels {
  /// Writes these columns of out_x and out_h_out, and adds their part of the weights' gradients to
  /// `dots`, which holds n values for each source that has weights.
  void (*backward)(const PostBackwardOperands& operands, int64_t token, Range cols, double* dots);
};

}  // namespace tilewright::mhc::on_cpu
