// Chooses the rounds of the expert block on a GPU, and sizes its products for an even routing.
#include "ops/mx/experts/cuda/experts_cuda_plan.h"

#include <algorithm>

#include "ops/mx/experts/cuda/experts_kernels.h"
#include "ops/mx/matmul/cuda/backward_plan.h"

namespace tilewright::mx::on_cuda {

using cuda::per_thread;

CudaExpertsPlan make_cuda_experts_plan(const char* op, const ExpertsShape& shape, int terms,
                                       const cuda::Gpu& gpu, std::optional<ForcedTile> forced,
                                       MXFormat format) {
  require_below(op, "H", shape.width, depth_bits);
  require_below(op, "I", shape.inner, depth_bits);
  require_below(op, "E", shape.held.size(), 30);
  require_below(op, "slots", shape.slots, 16);

  // Rounds are equal in size, and each product of a round takes up to `round_bytes`.
  const int64_t row_bytes = 4 * terms * std::max({2 * shape.inner, shape.width, int64_t{1}});
  const int64_t room = std::min(round_bytes / row_bytes, most_rows(forced));
  const int64_t most_tokens = std::max<int64_t>(room / std::max<int64_t>(shape.slots, 1), 1);
  const int64_t tokens = ceil_div(shape.tokens, ceil_div(shape.tokens, most_tokens));

  const int64_t rows = tokens * shape.slots;
  const int64_t held = shape.held.size();
  const int64_t total = std::max<int64_t>(shape.total_experts, 1);
  // With an even routing, this many of the held experts get any rows.
  const int64_t busy = 1 + (((std::min(rows, total) * held) - 1) / total);
  const Groups round{rows, held, terms, 1 + ((rows - 1) / total), busy};
  cuda::Launch route = per_thread("route", tokens * words_in(shape.width), list_threads);
  // One more block sorts the slots.
  ++route.blocks;
  return {.round_tokens = tokens,
          .route = route,
          .gate_and_up = product_of(op, round, 2, format, shape.inner, shape.width, gpu, forced),
          .activate = per_thread("activate", rows * words_in(shape.inner)),
          .down = product_of(op, round, 1, format, shape.width, shape.inner, gpu, forced),
          .mix = per_thread("mix", tokens * shape.width),
          .backward = backward_cut(rows, held, round.even_rows),
          .differentiate = {"differentiate", rows, differentiate_threads}};
}

}  // namespace tilewright::mx::on_cuda
