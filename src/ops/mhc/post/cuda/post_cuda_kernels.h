#pragma once

#include "cuda/rows.h"

namespace tilewright::mhc::on_cuda {

inline constexpr int post_threads = 128;

/// Up to this many, a thread holds its pack of every stream in registers, and `out` may be `x`.
inline constexpr int max_held_streams = 8;

/// A row is a token.
struct PostArgs {
  cuda::Rows x;
  cuda::Rows h_res;  ///< Dense for each token.
  cuda::Rows h_out;
  cuda::Rows h_post;
  cuda::Rows out;
  int64_t x_stride;  ///< From one stream to the next, in elements.
  int64_t out_stride;
  int64_t tokens;
  int64_t streams;
  cuda::Divisor packs;  ///< In a stream.
};

cuda::Kernel<PostArgs> post_kernel(DType dtype, bool vectors, int64_t streams);

/// Without `h_res`. It takes any number of streams, and `out` may be `x`.
cuda::Kernel<PostArgs> identity_kernel(DType dtype, bool vectors);

}  // namespace tilewright::mhc::on_cuda
