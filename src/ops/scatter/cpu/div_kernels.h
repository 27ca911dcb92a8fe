#pragma once

#include "core/row_plan.h"
#include "core/rows.h"

namespace tilewright::scatter::on_cpu {

struct DivOperands {
  DType dtype;
  Rows src;
  DType count_dtype;
  const void* count;  ///< Dense.
  MutableRows out;
  bool dense;  ///< Both src and out have no gaps between rows.
  int64_t cols;
  bool streaming;
};

struct DivKernels {
  void (*divide)(const DivOperands& operands, Tile tile);
};

}  // namespace tilewright::scatter::on_cpu
