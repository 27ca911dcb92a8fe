// The arguments of the GPU kernels of mhc_coefficients, mhc_pre and mhc_post_pre. One kernel
// projects the streams, and the other turns the projection into coefficients.
#pragma once

#include "ops/mhc/post/cuda/post_cuda_kernels.h"
#include "ops/mhc/pre/cuda/mixing_parameters.h"
#include "ops/mhc/reduce/cuda/reduce_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {

// ---- The projection

inline constexpr int project_threads = 256;
inline constexpr int project_tokens = 128;  ///< Tokens for a block: 16 for each warp.

/// A block takes a group of this many mixes. If there are several groups, their blocks are
/// neighbours, so that they share the streams in the L2 cache.
inline constexpr int project_mixes = usual_tiles * tile_mixes;

/// A *step* is this many vectors of one stream, one for each lane that shares a token in an mma.
inline constexpr int step_vectors = 4;

/// A *stage* is this many steps, whose loads are in flight together.
inline constexpr int stage_steps = 4;

/// With this many streams, the projection can also run mhc_post_pre's post step.
inline constexpr int fused_post_streams = 4;

/// A *round* is 1, 2 or 4 steps of each stream, over the same columns. A *split* is the consecutive
/// rounds that one block takes.
struct ProjectArgs {
  Streams x;
  Weight weight;
  int64_t tokens;
  int64_t width;
  int streams;
  int mixes;
  int round_shift;  ///< A round has 1 << round_shift steps of each stream.
  int64_t split_width;
  cuda::Divisor splits;
  cuda::Divisor mix_groups;

  /// [token][split][R + 1]: the products with the weight's rows, and then the sum of squares.
  float* partials;

  /// If `post.tokens` is not zero, the kernel first computes `x` by this post step. That needs
  /// `fused_post_streams` streams, `h_res` and aligned vectors.
  PostArgs post;
};

/// A block takes one group of mixes and one split, for `project_tokens` tokens.
cuda::Kernel<ProjectArgs> project_kernel(DType dtype, bool vectors);

// ---- The coefficients

inline constexpr int max_coefficient_threads = 256;

/// Each `Rows` has a row for each token. Those of results that are not wanted are null.
struct CoefficientArgs {
  ReduceArgs reduce;  ///< This kernel writes `reduce.h_pre`, and does not read it.
  Weight weight;
  Mixing mixing;
  const float* partials;
  int splits;
  double per_element;  ///< 1 / nD, or 0 if D is 0.
  cuda::Divisor by_width;
  cuda::Divisor token_blocks;
  cuda::Rows h_post;
  cuda::Rows h_res;
  cuda::Rows projection;
};

/// A token's first block writes its coefficients. If the token has more blocks, they compute h_in
/// meanwhile, which needs aligned vectors.
cuda::Kernel<CoefficientArgs> coefficient_kernel(DType dtype);

}  // namespace tilewright::mhc::on_cuda
