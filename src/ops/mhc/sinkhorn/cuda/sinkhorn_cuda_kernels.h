#pragma once

#include "cuda/rows.h"
#include "tilewright/mhc.h"

namespace tilewright::mhc::on_cuda {

/// Lanes that share a matrix of n rows.
constexpr int matrix_lanes(int64_t n) { return n <= 4 ? 8 : cuda::warp_size; }

/// A row is a token's matrix.
struct SinkhornArgs {
  cuda::Rows logits;
  cuda::Rows grad;
  cuda::Rows out;
  DType dtype;  ///< Of the logits, and of their gradient.
  int streams;
  int64_t tokens;
  MhcOptions options;
};

/// A block is a warp.
cuda::Kernel<SinkhornArgs> sinkhorn_kernel(bool backward);

}  // namespace tilewright::mhc::on_cuda
