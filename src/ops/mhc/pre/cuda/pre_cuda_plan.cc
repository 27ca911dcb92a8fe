// Chooses the splits and launches of mhc_pre and its backward pass on a GPU.
#include "ops/mhc/pre/cuda/pre_cuda_plan.h"

#include <algorithm>
#include <bit>

#include "ops/mhc/pre/cuda/pre_backward_cuda_kernels.h"
#include "ops/mhc/pre/cuda/pre_cuda_kernels.h"
#include "ops/mhc/sinkhorn/cuda/sinkhorn_cuda_plan.h"

namespace tilewright::mhc::on_cuda {
namespace {

static_assert(max_tiles * tile_mixes == max_mixes);

// These numbers of blocks suit a large GPU: one for each multiprocessor, and several for each. They
// ignore the actual GPU, so that it cannot change how sums are grouped.
constexpr int64_t a_block_each = 128;
constexpr int64_t plenty_of_blocks = 512;

}  // namespace

CudaPrePlan make_cuda_pre_plan(const PreShape& shape, DType dtype, bool may_reduce) {
  // Up to this many splits, the partial sums are small beside the streams.
  constexpr int64_t cheap_splits = 32;
  // A longer split would lose precision, because a thread sums in float32.
  constexpr int64_t max_split_steps = 256;
  const int64_t mix_groups = ceil_div(shape.mixes, project_mixes);
  const int64_t units = ceil_div(shape.tokens, project_tokens) * mix_groups;
  const int64_t wanted = std::max(ceil_div(a_block_each, units),
                                  std::min(ceil_div(plenty_of_blocks, units), cheap_splits));
  const int64_t vectors = vectors_in(shape.width, dtype);
  const int64_t split_steps =
      std::clamp<int64_t>(ceil_div(vectors, step_vectors * wanted), 1, max_split_steps);
  const int round_steps = cuda::power_of_two_for(split_steps, stage_steps);
  const int64_t split_width =
      round_up(split_steps, round_steps) * step_vectors * cuda::vector_bytes / size_of(dtype);
  const int64_t splits = ceil_div(shape.width, split_width);

  // With few tokens, the time goes to the latency of launches and loads, so extra blocks compute
  // h_in while the Sinkhorn iterations run. With many tokens, that would only keep whole blocks
  // waiting for one warp's iterations.
  constexpr int64_t few_tokens = 256;
  constexpr int64_t max_reducing_blocks = 8;  // each block adds up the partial sums again
  const bool few = shape.tokens <= few_tokens;
  const int threads = few ? max_coefficient_threads : cuda::warp_size;
  const int64_t token_blocks =
      1 + (few && may_reduce ? std::min(ceil_div(vectors, threads), max_reducing_blocks) : 0);
  return {.round_shift = std::countr_zero(static_cast<unsigned>(round_steps)),
          .split_width = split_width,
          .splits = splits,
          .mix_groups = mix_groups,
          .token_blocks = token_blocks,
          .project = {"project", units * splits, project_threads},
          .coefficients = {"coefficients", shape.tokens * token_blocks, threads}};
}

CudaPreBackwardPlan make_cuda_pre_backward_plan(const PreShape& shape) {
  // With fewer tokens, a split's partial sums would be about as large as its streams.
  constexpr int64_t min_split_tokens = 256;
  // With more tokens, a split would lose precision, because a thread sums in float32.
  constexpr int64_t max_split_tokens = 8192;
  const int64_t strips = ceil_div(shape.width, stream_gradient_cols);
  const int64_t units = strips * shape.streams;
  const int64_t wanted = ceil_div(3 * plenty_of_blocks, std::max<int64_t>(units, 1));
  const int64_t split_tokens =
      std::clamp(round_up(ceil_div(shape.tokens, wanted), stream_gradient_tokens), min_split_tokens,
                 max_split_tokens);
  const int64_t splits = ceil_div(shape.tokens, split_tokens);
  return {.strips = strips,
          .split_tokens = split_tokens,
          .splits = splits,
          .logits = per_matrix("logit_gradients", shape),
          .streams = {"stream_gradients", units * splits, stream_gradient_threads}};
}

}  // namespace tilewright::mhc::on_cuda
