// Chooses the rounds of the expert block on a GPU, and sizes its products for an even routing.
#include "ops/mx/experts/cuda/experts_cuda_plan.h"

#include <algorithm>

#include "ops/mx/experts/cuda/experts_kernels.h"
#include "ops/mx/matmul/cuda/backward_plan.h"

namespace tilewright::mx::on_cuda {
namespace {

using cuda::per_thread;

/// Returns the tokens in each of equal rounds, if a row needs `row_bytes` in the largest buffer.
/// Every round reads the weights again, so that buffer may grow as large as they are. Reading them
/// then costs no more than filling it.
int64_t tokens_per_round(const CudaExperts& experts, int64_t row_bytes, int64_t most_rows) {
  const ExpertsShape& shape = experts.shape;
  const int64_t weight_bytes =
      shape.held.size() * ((2 * shape.inner * data_bytes(experts.gate_and_up.format, shape.width)) +
                           (shape.width * data_bytes(experts.down.format, shape.inner)));
  const int64_t rows = std::min(std::max(round_bytes, weight_bytes) / row_bytes, most_rows);
  const int64_t most_tokens = std::max<int64_t>(rows / std::max<int64_t>(shape.slots, 1), 1);
  return ceil_div(shape.tokens, ceil_div(shape.tokens, most_tokens));
}

}  // namespace

CudaExpertsPlan make_cuda_experts_plan(const char* op, const CudaExperts& experts,
                                       const cuda::Gpu& gpu, std::optional<ForcedTile> forced) {
  const ExpertsShape& shape = experts.shape;
  const int terms = experts.terms;
  require_below(op, "H", shape.width, depth_bits);
  require_below(op, "I", shape.inner, depth_bits);
  require_below(op, "E", shape.held.size(), 30);
  require_below(op, "slots", shape.slots, 16);

  // The terms of a row are separate tokens, whose sums must be added up before the activation.
  const MXFormat format = experts.gate_and_up.format;
  const bool on_hopper = experts.gate_and_up.suit_tma &&
                         suits_hopper({format, gated_rows(shape.inner), shape.width, 0, 0}, gpu);
  const bool fuses = on_hopper && terms == 1 && !experts.is_backward;

  // A row has bfloat16 hidden values, or float32 sums of gate and up. Its result is float32, and
  // in the backward pass has two parts.
  const int64_t inner_bytes = terms * shape.inner * (fuses ? 2 : 8);
  const int64_t result_bytes = shape.width * 4 * (experts.is_backward ? 2 : terms);
  const int64_t row_bytes = std::max({inner_bytes, result_bytes, int64_t{1}});
  const int64_t tokens = tokens_per_round(experts, row_bytes, most_rows(forced));

  const int64_t rows = tokens * shape.slots;
  const int64_t held = shape.held.size();
  const int64_t total = std::max<int64_t>(shape.total_experts, 1);
  // With an even routing, this many of the held experts get any rows.
  const int64_t busy = 1 + (((std::min(rows, total) * held) - 1) / total);
  const Groups round{rows, held, terms, 1 + ((rows - 1) / total), busy};
  Workload gate_and_up =
      workload_of(round, format, fuses ? gated_rows(shape.inner) : shape.inner, shape.width);
  gate_and_up.matrices = on_hopper ? 1 : 2;
  const Workload down = workload_of(round, experts.down.format, shape.width, shape.inner);

  cuda::Launch route =
      per_thread("route", on_hopper ? 0 : tokens * words_in(shape.width), list_threads);
  ++route.blocks;  // This block sorts the slots.
  cuda::Launch gather;
  if (on_hopper && rows > 0) gather = pack_launch(shape.width, rows * terms, pack_room(gpu));
  gather.overlaps = on_hopper;
  return {.round_tokens = tokens,
          .fuses_activation = fuses,
          .route = route,
          .gather = gather,
          .gate_and_up = product_of(op, round, gate_and_up, on_hopper, gpu, forced),
          .activate = per_thread("activate", fuses ? 0 : rows * words_in(shape.inner)),
          .down = product_of(op, round, down, experts.down.suit_tma, gpu, forced),
          .mix = per_thread("mix", tokens * shape.width),
          .backward = backward_cut(rows, held, round.even_rows),
          .differentiate = {"differentiate", rows, differentiate_threads}};
}

}  // namespace tilewright::mx::on_cuda
