// Cuts mhc_post and its backward pass into units for the CPU.
#include "ops/mhc/post/post_plan.h"

namespace tilewright::mhc {

RowPlan make_post_plan(const Shape& shape, DType dtype, const Hardware& hardware) {
  return plan_elementwise({.op = post_name,
                           .rows = shape.streams > 0 ? shape.tokens : 0,
                           .cols = shape.width,
                           .column_bytes = column_bytes(shape, dtype)},
                          hardware);
}

PostBackwardPlan make_post_backward_plan(const Shape& shape, int64_t workers) {
  constexpr int64_t plenty_of_units = 256;
  const int64_t width = std::max<int64_t>(shape.width, 1);
  const int64_t wanted = ceil_div(plenty_of_units, std::max<int64_t>(shape.tokens, 1));
  const int64_t piece = round_up(ceil_div(width, wanted), backward_strip);
  const int64_t pieces = ceil_div(width, piece);
  return {piece, pieces, Split(shape.tokens * pieces, workers)};
}

}  // namespace tilewright::mhc
