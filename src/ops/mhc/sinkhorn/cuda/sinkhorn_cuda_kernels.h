// The arguments of the GPU kernel of mhc_sinkhorn and its backward pass.
#pragma once

#include "cuda/rows.h"
#include "tilewright/mhc.h"

namespace tilewright::mhc::on_cuda {

/// The number of lanes that share a matrix of n rows.
constexpr int matrix_lanes(int64_t n) { return n <= 4 ? 8 : cuda::warp_size; }

/// Each tensor has a row for each token, which holds its whole matrix.
struct SinkhornArgs {
  cuda::Rows logits;
  cuda::Rows grad;
  cuda::Rows out;
  DType dtype;  ///< The dtype of the logits, and of their gradient.
  int streams;
  int64_t tokens;
  MhcOptions options;
};

/// Each block must be one warp.
cuda::Kernel<SinkhornArgs> sinkhorn_kernel(bool backward);

}  // namespace tilewright::mhc::on_cuda
