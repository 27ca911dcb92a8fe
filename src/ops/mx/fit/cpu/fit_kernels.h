// The CPU's kernel for mx_fit. A *strip* is the rows that it fits together, a row to a lane.
#pragma once

#include "core/rows.h"
#include "ops/mx/format/mx_format.h"

namespace tilewright::mx::on_cpu {

struct FitOperands {
  MXFormat format;
  int64_t k;
  Rows weight;
  const int64_t* order;  ///< Null without feedback.
  Rows factor;
  MutableRows data;
  MutableRows scale;
};

struct FitKernels {
  int64_t strip_rows;

  /// `rows` is at most a strip. With feedback, `errors` is room for K * `strip_rows` values.
  void (*fit_strip)(const FitOperands& operands, Range rows, float* errors);
};

}  // namespace tilewright::mx::on_cpu
