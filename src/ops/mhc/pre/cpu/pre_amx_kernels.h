// The interface of the AMX kernels of mhc_pre and its backward pass, and the memory that they work
// in. split_product.h defines terms and steps.
#pragma once

#include "cpu/machine.h"
#include "ops/mhc/pre/cpu/pre_backward_kernels.h"
#include "ops/mhc/pre/cpu/projection_kernels.h"

namespace tilewright::mhc::on_cpu {

/// The number of bfloat16 terms that hold a float32 exactly.
inline constexpr int64_t max_terms = 3;

inline constexpr int64_t max_mix_steps = ceil_div(max_mixes, amx_side);

/// One term of each of 32 by 32 values, as two tiles. A word holds two bfloat16 values.
struct alignas(64) TilePair {
  std::uint32_t rows[amx_side][amx_side / 2];
};

// A buffer has room for any shape and dtype. Operands fill their arrays from the start and without
// gaps, so a smaller job touches less of it.

struct AmxProjectionBuffer {
  static constexpr int64_t column_steps = projection_piece / amx_side;

  TilePair weight[max_mix_steps * column_steps * max_terms];
  TilePair x[column_steps * max_terms];
  float sums[amx_side][max_mix_steps * amx_side];
  double piece_totals[amx_block * (max_mixes + 1)];
  /// Room for the `totals` that the caller passes to `project`.
  double totals[amx_block * (max_mixes + 1)];
};

struct AmxProjectionKernels {
  /// Does what `ProjectionKernels::project` does, for up to `amx_block` tokens.
  void (*project)(const ProjectionOperands& operands, Tile tile, AmxProjectionBuffer* buffer,
                  double* totals);
};

struct AmxPreBackwardBuffer {
  static constexpr int64_t column_steps = widest_slice / amx_side;
  static constexpr int64_t token_steps = amx_block / amx_side;
  /// The spare cache line keeps rows from falling into one cache set.
  static constexpr int64_t stride = widest_slice + 16;

  // These serve the gradient of x, for one group of tokens at a time.
  TilePair mix_gradients[max_mix_steps * max_terms];
  TilePair weight[column_steps * max_mix_steps * max_terms];
  float projected[amx_side][stride];

  // These serve the gradient of the weight, for one block of tokens at a time.
  TilePair transposed_mix_gradients[max_mix_steps * token_steps * max_terms];
  TilePair x[column_steps * token_steps * max_terms];
  float sums[amx_side][amx_side];
  float weight_gradient[max_mixes][stride];
};

struct AmxPreBackwardKernels {
  /// Does what `PreBackwardKernels::spread` does.
  void (*spread)(const PreBackwardOperands& operands, PreBackwardUnit unit,
                 AmxPreBackwardBuffer* buffer);
};

/// Returns null if this machine has no AMX, or if vectors are faster on this shape.
template <class Kernels>
const Kernels* amx_kernels_for(const PreShape& shape) {
  return suits_amx(shape) ? cpu::amx_kernels<Kernels>(cpu::machine().isa) : nullptr;
}

}  // namespace tilewright::mhc::on_cpu
