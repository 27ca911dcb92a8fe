// The CPU's kernels for mx_quantize.
#pragma once

#include "core/row_plan.h"
#include "core/rows.h"
#include "ops/mx/convert/scale_rules.h"

namespace tilewright::mx::on_cpu {

struct QuantizeOperands {
  DType dtype;
  Rows x;
  MXFormat format;
  ScaleRounding rounding;
  MutableRows data;
  MutableRows scale;
  bool rows_join;  ///< Whether rows are whole blocks, with no gaps between the rows.
};

struct QuantizeKernels {
  /// The largest magnitude in those blocks of a tile that hold no NaN or Inf.
  float (*largest_magnitude)(const QuantizeOperands& operands, Tile tile);

  /// If the format has a tensor scale, the tile must lie in one matrix, and `global` is that
  /// matrix's global scale.
  void (*quantize)(const QuantizeOperands& operands, Tile tile, GlobalScale global);
};

}  // namespace tilewright::mx::on_cpu
