// The arguments of mhc_post's GPU kernels.
#pragma once

#include "cuda/rows.h"

namespace tilewright::mhc::on_cuda {

inline constexpr int post_threads = 128;

/// With up to this many streams, a thread holds its pack of each in registers, and `out` may be
/// `x`.
inline constexpr int max_held_streams = 8;

/// Each tensor has a row for each token.
struct PostArgs {
  cuda::Rows x;
  cuda::Rows h_res;  ///< A token's matrix has no gaps.
  cuda::Rows h_out;
  cuda::Rows h_post;
  cuda::Rows out;
  int64_t x_stride;  ///< From one stream to the next, in elements.
  int64_t out_stride;
  int64_t tokens;
  int64_t streams;
  cuda::Divisor packs;  ///< The number of packs in a stream.
};

cuda::Kernel<PostArgs> post_kernel(DType dtype, bool vectors, int64_t streams);

/// The kernel without `h_res`. It takes any number of streams, and `out` may be `x`.
cuda::Kernel<PostArgs> identity_kernel(DType dtype, bool vectors);

}  // namespace tilewright::mhc::on_cuda
