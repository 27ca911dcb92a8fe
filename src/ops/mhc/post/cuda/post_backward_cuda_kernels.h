#pragma once

#include "ops/mhc/cuda/stream_rows.h"

namespace tilewright::mhc::on_cuda {

/// A row is a token.
struct PostBackwardArgs {
  cuda::Rows grad;
  cuda::Rows x;
  cuda::Rows h_res;
  cuda::Rows h_out;
  cuda::Rows h_post;
  cuda::Rows out_x;
  cuda::Rows out_h_res;
  cuda::Rows out_h_out;
  cuda::Rows out_h_post;
  int64_t grad_stride;  ///< From one stream to the next, in elements.
  int64_t x_stride;
  int64_t out_x_stride;
  int64_t tokens;
  int64_t width;
  int64_t streams;
  int64_t first_weighted;  ///< The first source that has weights: 0, or n for the identity.
  int64_t splits;
  cuda::Divisor by_splits;
  cuda::Divisor by_sources;
  cuda::Divisor by_weights;  ///< Of a token.
  float* partials;           ///< [token][split][weight], unless there is one split.
};

/// The usual n, and the only one that is worth the time to compile a kernel for.
inline constexpr int held_backward_streams = 4;

/// A block for each split of a token. It needs that n, `h_res` and aligned vectors.
cuda::Kernel<PostBackwardArgs> held_backward_kernel(DType dtype);

/// A block for each source of each split. It gives the same bits.
cuda::Kernel<PostBackwardArgs> source_backward_kernel(DType dtype, cuda::Packing packing);

/// A thread for each weight of each token.
cuda::Kernel<PostBackwardArgs> merge_splits_kernel();

}  // namespace tilewright::mhc::on_cuda
