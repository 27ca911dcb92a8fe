// The arguments of the GPU kernels of mhc_reduce and its backward pass. A *split* is one block's
// share of a sum.
#pragma once

#include "ops/mhc/cuda/stream_rows.h"

namespace tilewright::mhc::on_cuda {

inline constexpr int reduce_threads = 128;

/// Each tensor has a row for each token.
struct ReduceArgs {
  Streams x;
  cuda::Rows h_pre;
  cuda::Rows out;
  int64_t tokens;
  int64_t streams;
  int64_t width;
  cuda::Divisor packs;  ///< The number of packs in a stream.
};

/// A thread takes one pack of the result.
cuda::Kernel<ReduceArgs> reduce_kernel(DType dtype, bool vectors);

/// Rows of float32 sums, to each of which several blocks contribute a partial sum.
struct SplitSums {
  cuda::Rows out;
  float* partials;  ///< [split][row][col], unless there is one split, which writes `out` itself.
  int64_t splits;
  int64_t rows;
  cuda::Divisor cols;
};

/// A thread takes one sum, and adds its splits in order, in float64.
cuda::Kernel<SplitSums> add_splits_kernel();

struct ReduceBackwardArgs {
  cuda::Rows grad;
  Streams x;
  cuda::Rows h_pre;
  Streams out_x;  ///< May be null, and then `h_pre` may be null too.
  SplitSums out_h_pre;
  int64_t streams;
  int64_t width;
  cuda::Divisor by_splits;
};

/// A block takes one split of a token's columns.
cuda::Kernel<ReduceBackwardArgs> reduce_backward_kernel(DType dtype, bool vectors);

}  // namespace tilewright::mhc::on_cuda
