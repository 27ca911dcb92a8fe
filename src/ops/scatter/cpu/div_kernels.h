// The interface between scatter_mean_div's CPU driver and its kernels.
#pragma once

#include "core/row_plan.h"
#include "core/rows.h"

namespace tilewright::scatter::on_cpu {

struct DivOperands {
  DType dtype;
  Rows src;
  DType count_dtype;
  const void* count;  ///< One count for each row, without gaps.
  MutableRows out;
  bool dense;  ///< Whether neither src nor out has gaps between rows.
  int64_t cols;
  bool streaming;
};

struct DivKernels {
  void (*divide)(const DivOperands& operands, Tile tile);
};

}  // namespace tilewright::scatter::on_cpu
