#pragma once

#include "ops/mhc/post/cuda/post_cuda_kernels.h"
#include "ops/mhc/pre/cuda/mixing_parameters.h"
#include "ops/mhc/reduce/cuda/reduce_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {

// ---- The projection

inline constexpr int project_threads = 256;
inline constexpr int project_tokens = 128;  ///< Of a block: 16 for each warp.

/// A block takes this many mixes. With more, neighbouring blocks share the streams in the L2 cache.
inline constexpr int project_mixes = usual_tiles * tile_mixes;

/// A *step* is this many vectors of one stream, one for each lane that shares a token in an mma.
inline constexpr int step_vectors = 4;

/// A *stage* is this many steps, whose loads are in flight together.
inline constexpr int stage_steps = 4;

/// The n for which the projection can run the post step itself.
inline constexpr int fused_post_streams = 4;

/// A *round* is 1, 2 or 4 steps of each stream, over the same columns. A split is a run of rounds.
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

  /// If it has tokens, it makes `x`. It needs that n, `h_res` and aligned vectors.
  PostArgs post;
};

/// A block for each group of mixes of each split of a tile of tokens.
cuda::Kernel<ProjectArgs> project_kernel(DType dtype, bool vectors);

// ---- The coefficients

inline constexpr int max_coefficient_threads = 256;

/// A row is a token. Results that are not wanted are null.
struct CoefficientArgs {
  ReduceArgs reduce;  ///< Its `h_pre` is a result here.
  Weight weight;
  Mixing mixing;
  const float* partials;
  int splits;
  double per_element;  ///< 1 / nD, or 0 if there are none.
  cuda::Divisor by_width;
  cuda::Divisor token_blocks;
  cuda::Rows h_post;
  cuda::Rows h_res;
  cuda::Rows projection;
};

/// A token's first block writes its coefficients. Any others share the reduction meanwhile, which
/// needs aligned vectors.
cuda::Kernel<CoefficientArgs> coefficient_kernel(DType dtype);

}  // namespace tilewright::mhc::on_cuda
