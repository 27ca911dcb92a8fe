#pragma once

#include "core/row_plan.h"
#include "core/rows.h"
#include "ops/mhc/pre/pre_plan.h"
#include "ops/mhc/reduce/cpu/reduce_kernels.h"

namespace tilewright::mhc::on_cpu {

/// What all columns of a token share, besides f * dm. pre_backward.h has the formulas.
struct TokenTerms {
  float h_pre[max_streams];
  float factor;
  float pull;
};

/// A row is a token, and an absent gradient has null rows.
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
  float* out_weight;  ///< The first of the R rows of its sum, or null.
  int64_t out_weight_stride;
};

struct PreBackwardKernels {
  /// `buffer` has the plan's `tile_floats`.
  void (*spread)(const PreBackwardOperands& operands, PreBackwardUnit unit, float* buffer);

  /// `ReduceKernels::dots` in float64, where no finite input overflows.
  void (*wide_dots)(const Streams& streams, const void* other, double* out);
};

}  // namespace tilewright::mhc::on_cpu
