// The CPU's kernels for mx_quantize.
#pragma once

#include "core/row_plan.h"
#include "core/rows.h"
#include "ops/mx/convert/scale_rules.h"

namespace tilewright::mx {

struct QuantizeOperands {
  DType dtype;
  Rows x;
  MXFormat format;
  ScaleRounding rounding;
  MutableRows data;
  MutableRows scale;
  bool rows_join;  ///< Each row is whole blocks, and starts where the one before ends.
};

struct QuantizeKernels {
  void (*quantize)(const QuantizeOperands& operands, Tile tile);
};

}  // namespace tilewright::mx
