// The terms are those of ops/mhc/pre/pre_backward.h.
#pragma once

#include "ops/mhc/pre/cuda/mixing_parameters.h"
#include "ops/mhc/reduce/cuda/reduce_cuda_kernels.h"

namespace tilewright::mhc::on_cuda {

/// What the logits' kernel leaves of each token for the two that follow. Tokens are neighbours.
struct TokenRecords {
  float* data;
  int64_t tokens;
  int streams;
  int mixes;

  constexpr int fields() const { return (2 * mixes) + streams + 5; }
  constexpr float* field(int number) const { return data + (number * tokens); }

  /// Of the gradients of the bias, and then of the three scales.
  constexpr float* terms(int number) const { return field(number); }
  constexpr float* factor() const { return field(mixes + 3); }
  constexpr float* pull() const { return field(mixes + 4); }
  constexpr float* h_pre(int stream) const { return field(mixes + 5 + stream); }
  constexpr float* scaled_dm(int mix) const { return h_pre(streams + mix); }  ///< f * dm
};

/// A row is a token. Gradients that are absent are null.
struct LogitGradientArgs {
  cuda::Rows projection;
  cuda::Rows dots;  ///< Of each stream with grad.h_in.
  cuda::Rows grad_h_pre;
  cuda::Rows grad_h_post;
  cuda::Rows grad_h_res;
  Mixing mixing;
  float per_element;  ///< 1 / nD
  TokenRecords records;
};

/// A block is a warp, and a token has the lanes of its matrix.
cuda::Kernel<LogitGradientArgs> logit_gradient_kernel();

inline constexpr int token_sum_threads = 256;

struct TokenSumArgs {
  TokenRecords records;
  float* out_bias;
  float* out_scale;
};

/// A block for each element of the two results.
cuda::Kernel<TokenSumArgs> token_sum_kernel();

inline constexpr int stream_gradient_threads = 128;
inline constexpr int stream_gradient_cols = 128;    ///< Of a block: 32 for each warp.
inline constexpr int stream_gradient_tokens = 128;  ///< A split has a multiple of these.

/// A row is a token. Tensors that are absent are null.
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
  cuda::Divisor strips;  ///< In a stream.
};

/// A block for each stream of each strip of columns of each split of the tokens.
cuda::Kernel<StreamGradientArgs> stream_gradient_kernel(DType dtype, bool vectors, int64_t mixes);

}  // namespace tilewright::mhc::on_cuda
