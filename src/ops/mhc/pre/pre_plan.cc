// Cuts mhc_pre and its backward pass into units for the CPU, and decides when AMX is used.
#include "ops/mhc/pre/pre_plan.h"

#include "core/dtypes.h"

namespace tilewright::mhc {
namespace {

constexpr int64_t narrowest_slice = 32;  // the largest pack

int64_t pieces_of(const PreShape& shape) { return ceil_div(shape.width, projection_piece); }

/// Whether workers should share pieces, because there are too few tokens to give each worker
/// `block` of them.
bool lacks_tokens(const PreShape& shape, int64_t block, const Hardware& hardware) {
  return hardware.workers > 1 && pieces_of(shape) > 1 && shape.tokens < block * hardware.workers;
}

PrePlan plan_blocks(const PreShape& shape, int64_t group, int64_t block, bool shares_tokens,
                    const Hardware& hardware) {
  const int64_t blocks = ceil_div(shape.tokens, block);
  const int64_t units = shares_tokens ? blocks * pieces_of(shape) : ceil_div(shape.tokens, group);
  return {group, block, blocks, pieces_of(shape), shares_tokens, Split(units, hardware.workers)};
}

/// Cuts the tokens into parts of whole panels. `cut_slices` completes the plan.
PreBackwardPlan cut_parts(const PreShape& shape, int64_t panel) {
  constexpr int64_t plenty_of_units = 64;
  const int64_t width = std::max<int64_t>(shape.width, 1);

  // Each part writes its own gradient of the weight to memory. A part of under 256 tokens would not
  // repay that, and one of over 4096 would lose precision in float32.
  const int64_t wanted = ceil_div(plenty_of_units, shape.streams * ceil_div(width, widest_slice));
  const int64_t part =
      round_up(std::clamp<int64_t>(ceil_div(shape.tokens, wanted), 256, 4096), panel);
  return {.slice = std::min(round_up(width, narrowest_slice), widest_slice),
          .slices = 0,
          .part = part,
          .parts = std::max<int64_t>(ceil_div(shape.tokens, part), 1),
          .padded_mixes = round_up(shape.mixes, panel_multiple),
          .split = {}};
}

PreBackwardPlan cut_slices(PreBackwardPlan plan, const PreShape& shape, const Hardware& hardware) {
  plan.slices = ceil_div(shape.width, plan.slice);
  plan.split = Split(plan.parts * shape.streams * plan.slices, hardware.workers);
  return plan;
}

}  // namespace

// These limits come from counting cycles, not from timing. For 32 columns and 24 mixes, AMX takes
// about 300 cycles to split the weight and 200 to multiply up to 32 tokens, whereas vectors take 24
// cycles for each token. Tiles also pad the mixes to 32, so vectors keep up with them for up to 12
// mixes.
bool suits_amx(const PreShape& shape) { return shape.tokens >= amx_side && shape.mixes > 12; }

PrePlan make_pre_plan(const PreShape& shape, DType dtype, const Hardware& hardware) {
  const int64_t token_bytes = std::max<int64_t>(shape.streams * shape.width, 1) * size_of(dtype);
  const int64_t fitting = round_down(hardware.fast_memory / token_bytes, token_group);
  return plan_blocks(shape, token_group, std::clamp(fitting, token_group, max_block),
                     lacks_tokens(shape, max_block, hardware), hardware);
}

PrePlan make_amx_pre_plan(const PreShape& shape, const Hardware& hardware) {
  if (!lacks_tokens(shape, amx_block, hardware)) {
    return plan_blocks(shape, amx_side, amx_block, /*shares_tokens=*/false, hardware);
  }
  const int64_t for_two_units_each = shape.tokens * pieces_of(shape) / (2 * hardware.workers);
  const int64_t block = std::clamp(round_down(for_two_units_each, amx_side), amx_side, amx_block);
  return plan_blocks(shape, amx_side, block, /*shares_tokens=*/true, hardware);
}

PreBackwardPlan make_pre_backward_plan(const PreShape& shape, const Hardware& hardware) {
  PreBackwardPlan plan = cut_parts(shape, panel_tokens);
  while (plan.slice > narrowest_slice &&
         plan.tile_floats() * bytes_of<float> > hardware.fast_memory / 2) {
    plan.slice = round_up(plan.slice / 2, narrowest_slice);
  }
  return cut_slices(plan, shape, hardware);
}

PreBackwardPlan make_amx_pre_backward_plan(const PreShape& shape, const Hardware& hardware) {
  return cut_slices(cut_parts(shape, amx_block), shape, hardware);
}

}  // namespace tilewright::mhc
