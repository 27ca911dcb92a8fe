// The arguments of mhc_post_backward's GPU kernels. A *split* is one block's share of a token's
// columns, and post_backward.h defines sources and weights.
#pragma once

#include "ops/mhc/cuda/stream_rows.h"

namespace tilewright::mhc::on_cuda {

/// Each tensor has a row for each token.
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
  cuda::Divisor by_weights;  ///< Divides by the number of weights in a token.
  float* partials;           ///< [token][split][weight], unless there is one split.
};

/// A block takes one split of a token, and moves each element once. The kernel needs aligned
/// vectors, and from 1 to `max_held_streams` streams.
cuda::Kernel<PostBackwardArgs> held_backward_kernel(DType dtype, int64_t streams, bool identity);

/// A block takes one source of a split. The bits are the same as `held_backward_kernel` gives.
cuda::Kernel<PostBackwardArgs> source_backward_kernel(DType dtype, cuda::Packing packing);

/// A thread adds up the splits' partial sums for one weight of one token.
cuda::Kernel<PostBackwardArgs> merge_splits_kernel();

}  // namespace tilewright::mhc::on_cuda
