// Launches either tier's matrix kernel, for dense products, grouped ones and the expert block.
#pragma once

#include "ops/mx/matmul/cuda/hopper/hopper_args.h"
#include "ops/mx/matmul/cuda/kernel_operands.h"
#include "ops/mx/matmul/cuda/tile_choice.h"

namespace tilewright::mx::on_cuda {

/// Packed activations.
struct Tokens {
  const void* panels;
  int count;
  int terms;
  BandList list = {};        ///< It has no address in a dense product.
  TensorScales scales = {};  ///< Only the portable kernel takes these.
};

/// Whether the Hopper kernel's loaders can read `b`.
bool suit_tma(const Matrices& b);

void multiply(const cuda::Call& call, const TileChoice& choice, const cuda::Launch& launch,
              const Tokens& a, const Matrices& b, const Result& result);

/// Takes the FP8 route, or the exact one if the folding pass has set `needs_exact`.
void multiply_folded(const cuda::Call& call, const HopperChoice& choice, const cuda::Launch& launch,
                     const Tokens& a, const Matrices& b, const Result& result,
                     const FoldScales& fold_scales, const int* needs_exact);

/// Multiplies tokens of one term by `gate` and by `up`, and packs the activation into `hidden`.
void multiply_gated(const cuda::Call& call, const HopperChoice& choice, const cuda::Launch& launch,
                    const Tokens& a, const Matrices& gate, const Matrices& up,
                    const GatedActivation& activation, void* hidden);

}  // namespace tilewright::mx::on_cuda
