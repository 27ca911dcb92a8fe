// The interface of mhc_pre_backward's CPU kernels. pre_backward.h has the formulas and defines f,
// dm and pull, and pre_plan.h defines slices, parts and panels.
#pragma once

#include "core/row_plan.h"
#include "core/rows.h"
#include "ops/mhc/pre/pre_plan.h"
#include "ops/mhc/reduce/cpu/reduce_kernels.h"

namespace tilewright::mhc::on_cpu {

/// The values that all columns of a token share, apart from f * dm.
struct TokenTerms {
  float h_pre[max_streams];
  float factor;
  float pull;
};

/// Each `Rows` has a row for each token. Those of an absent gradient are null.
struct PreBackwardOperands {
  DType dtype;
  PreShape shape;
  PreBackwardPlan plan;
  const TokenTerms* terms;
  const float* mix_gradients;  ///< f * dm, padded with zeros to whole panels and `padded_mixes`.
  const float* weight;
  int64_t weight_stride;
  Rows x;
  Rows grad_x;
  Rows grad_h_in;
  MutableRows out_x;
  int64_t x_stride;  ///< Elements from one stream to the next.
  int64_t grad_x_stride;
  int64_t out_x_stride;
  bool streaming;
};

struct PreBackwardUnit {
  int64_t stream;
  Tile tile;
  /// Where this part's R rows of the weight's gradient start, or null if they are not wanted.
  float* out_weight;
  int64_t out_weight_stride;
};

struct PreBackwardKernels {
  /// Spreads f * dm back over a unit's columns, which gives the gradients of x and of the weight
  /// there. `buffer` must hold the plan's `tile_floats`.
  void (*spread)(const PreBackwardOperands& operands, PreBackwardUnit unit, float* buffer);

  /// Does what `ReduceKernels::dots` does, but in float64, where no finite float32 input overflows.
  void (*wide_dots)(const Streams& streams, const void* other, double* out);
};

}  // namespace tilewright::mhc::on_cpu
