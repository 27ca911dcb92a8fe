// The interface of the CPU kernel for the backward passes of softmax_grad_front and softmax_grad.
#pragma once

#include "core/row_plan.h"
#include "core/rows.h"

namespace tilewright::softmax::on_cpu {

/// The rows of a `StagedBackward`.
struct BackwardOperands {
  DType dtype;
  bool front;
  bool one_sum_a_row;
  bool streaming;
  Rows grad;
  Rows dy;
  Rows y;
  Rows s;
  Rows z;
  MutableRows out_dy;
  MutableRows out_y;
};

struct BackwardKernels {
  void (*apply)(const BackwardOperands& operands, Tile tile);
};

}  // namespace tilewright::softmax::on_cpu
