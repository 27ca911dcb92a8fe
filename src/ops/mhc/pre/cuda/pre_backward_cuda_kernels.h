// The arguments of mhc_pre_backward's GPU kernels. pre_backward.h has the formulas, and defines f,
// dm and pull.
#pragma once

#include "ops/mhc/pre/cuda/mixing_parameters.h"
#include "ops/mhc/reduce/cuda/reduce_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {

/// The power of two in whose units a token's pull and f * dm are recorded. For a huge token they
/// would otherwise be subnormal, and their bfloat16 parts would lose most of their bits.
constexpr float unit_for(float factor) { return factor < 0x1p-64F ? 0x1p-24F : 1.0F; }

/// What `logit_gradient_kernel` records about each token for the two kernels that follow it. The
/// layout is [field][token].
struct TokenRecords {
  float* data;
  double* term_data;
  int64_t tokens;
  int streams;
  int mixes;

  constexpr int fields() const { return mixes + streams + 2; }
  constexpr float* field(int number) const { return data + (number * tokens); }

  /// Each token's term of one gradient. The R elements of the bias come first, then the three
  /// scales.
  constexpr double* terms(int number) const { return term_data + (number * tokens); }
  constexpr int term_count() const { return mixes + 3; }

  constexpr float* factor() const { return field(0); }
  constexpr float* pull() const { return field(1); }
  constexpr float* h_pre(int stream) const { return field(2 + stream); }
  constexpr float* scaled_dm(int mix) const { return h_pre(streams + mix); }  ///< f * dm
};

/// Each `Rows` has a row for each token. Those of absent gradients are null.
struct LogitGradientArgs {
  cuda::Rows projection;
  cuda::Rows dots;  ///< The dot product of each stream with grad.h_in, in float32.
  Streams x;        ///< This and `grad_h_in` are read only where `dots` has left its range.
  cuda::Rows grad_h_in;
  cuda::Rows grad_h_pre;
  cuda::Rows grad_h_post;
  cuda::Rows grad_h_res;
  Mixing mixing;
  DType dtype;
  int64_t width;
  double per_element;  ///< 1 / nD
  TokenRecords records;
};

/// A block is one warp, and each token gets as many lanes as its Sinkhorn matrix needs.
cuda::Kernel<LogitGradientArgs> logit_gradient_kernel();

inline constexpr int token_sum_threads = 256;

struct TokenSumArgs {
  TokenRecords records;
  float* out_bias;
  float* out_scale;
};

/// A block sums one element of the bias's or the scales' gradient over all tokens.
cuda::Kernel<TokenSumArgs> token_sum_kernel();

inline constexpr int stream_gradient_threads = 128;
inline constexpr int stream_gradient_cols = 128;    ///< Columns for a block: 32 for each warp.
inline constexpr int stream_gradient_tokens = 128;  ///< A split's tokens are a multiple of this.

/// Tensors that are absent are null.
struct StreamGradientArgs {
  Streams x;
  Streams grad_x;
  cuda::Rows grad_h_in;
  Streams out_x;
  Weight weight;
  SplitSums out_weight;
  bool out_weight_vectors;
  TokenRecords records;
  int64_t width;
  int64_t split_tokens;
  cuda::Divisor by_streams;
  cuda::Divisor strips;  ///< The number of strips in a stream.
};

/// A block takes one *strip* of one stream's columns, over one *split* of the tokens.
cuda::Kernel<StreamGradientArgs> stream_gradient_kernel(DType dtype, bool vectors, int64_t mixes);

}  // namespace tilewright::mhc::on_cuda
