// The interface of mhc_post's CPU kernel.
#pragma once

#include "core/row_plan.h"
#include "core/rows.h"

namespace tilewright::mhc::on_cpu {

struct PostOperands {
  DType dtype;
  int64_t streams;
  Rows x;
  int64_t x_stride;  ///< Elements from one stream to the next.
  Rows h_res;
  bool identity;
  Rows h_out;
  Rows h_post;
  MutableRows out;
  int64_t out_stride;
  bool streaming;  ///< May be true only if `out_stride` is whole cache lines.
  int64_t strip;   ///< Columns that a worker's buffer holds of each stream.
};

struct PostKernels {
  /// `buffer` has room for two strips of every stream.
  void (*post)(const PostOperands& operands, Tile tile, void* buffer);
};

}  // namespace tilewright::mhc::on_cpu
