#include "ops/mhc/pre_plan.h"

#include "core/dtypes.h"

namespace tilewright::mhc {

PrePlan make_pre_plan(const PreShape& shape, DType dtype, const Hardware& hardware) {
  const int64_t token_bytes = std::max<int64_t>(shape.streams * shape.width, 1) * size_of(dtype);
  const int64_t fitting = round_down(hardware.fast_memory / token_bytes, token_group);
  const int64_t block = std::clamp(fitting, token_group, max_block);
  const int64_t blocks = ceil_div(shape.tokens, block);
  const int64_t pieces = ceil_div(shape.width, projection_piece);
  const bool shares_tokens =
      hardware.workers > 1 && pieces > 1 && shape.tokens < max_block * hardware.workers;
  const int64_t units = shares_tokens ? blocks * pieces : ceil_div(shape.tokens, token_group);
  return {block, blocks, pieces, shares_tokens, Split(units, hardware.workers)};
}

PreBackwardPlan make_pre_backward_plan(const PreShape& shape, const Hardware& hardware) {
  constexpr int64_t widest_slice = 512;
  constexpr int64_t narrowest_slice = 32;  // the largest pack
  constexpr int64_t plenty_of_units = 64;
  const int64_t width = std::max<int64_t>(shape.width, 1);

  // A shorter part would not repay its sum's trip to memory; a longer one would lose precision.
  const int64_t wanted = ceil_div(plenty_of_units, shape.streams * ceil_div(width, widest_slice));
  const int64_t part =
      round_up(std::clamp<int64_t>(ceil_div(shape.tokens, wanted), 256, 4096), panel_tokens);

  PreBackwardPlan plan{.slice = std::min(round_up(width, narrowest_slice), widest_slice),
                       .slices = 0,
                       .part = part,
                       .parts = std::max<int64_t>(ceil_div(shape.tokens, part), 1),
                       .padded_mixes = round_up(shape.mixes, panel_multiple),
                       .split = {}};
  while (plan.slice > narrowest_slice &&
         plan.tile_floats() * bytes_of<float> > hardware.fast_memory / 2) {
    plan.slice = round_up(plan.slice / 2, narrowest_slice);
  }
  plan.slices = ceil_div(shape.width, plan.slice);
  plan.split = Split(plan.parts * shape.streams * plan.slices, hardware.workers);
  return plan;
}

}  // namespace tilewright::mhc
