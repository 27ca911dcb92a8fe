#pragma once

#include "ops/mhc/cuda/stream_rows.h"

namespace tilewright::mhc::on_cuda {

inline constexpr int reduce_threads = 128;

/// A row is a token.
struct ReduceArgs {
  Streams x;
  cuda::Rows h_pre;
  cuda::Rows out;
  int64_t tokens;
  int64_t streams;
  int64_t width;
  cuda::Divisor packs;  ///< In a stream.
};

/// A thread for each pack of the result.
cuda::Kernel<ReduceArgs> reduce_kernel(DType dtype, bool vectors);

/// Float32 rows that several blocks have each summed a part of.
struct SplitSums {
  cuda::Rows out;
  float* partials;  ///< [split][row][col], unless there is one split, which writes `out` itself.
  int64_t splits;
  int64_t rows;
  cuda::Divisor cols;
};

/// A thread for each sum. It adds the splits in order, in float64.
cuda::Kernel<SplitSums> add_splits_kernel();

struct ReduceBackwardArgs {
  cuda::Rows grad;
  Streams x;
  cuda::Rows h_pre;
  Streams out_x;  ///< If it is null, so may `h_pre` be.
  SplitSums out_h_pre;
  int64_t streams;
  int64_t width;
  cuda::Divisor by_splits;
};

/// A block for each split of a token.
cuda::Kernel<ReduceBackwardArgs> reduce_backward_kernel(DType dtype, bool vectors);

}  // namespace tilewright::mhc::on_cuda
