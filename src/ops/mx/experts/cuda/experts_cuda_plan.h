// The launches of the expert block on a GPU, which are the same for any routing.
#pragma once

#include "ops/mx/experts/experts.h"
#include "ops/mx/matmul/cuda/grouped_cuda_plan.h"

namespace tilewright::mx::on_cuda {

/// What decides the block's plan, beside the GPU.
struct CudaExperts {
  struct Weights {
    MXFormat format = MXFormat::e2m1;
    bool suit_tma = true;  ///< Whether the copy engine can use their addresses and strides.
  };

  ExpertsShape shape;
  int terms = 1;
  Weights gate_and_up = {};
  Weights down = {};
  bool is_backward = false;  ///< The backward pass needs the sums of gate and up themselves.
};

/// Each round routes its tokens, multiplies by gate and up, activates, multiplies by down, and
/// mixes each token's slots.
///
/// The portable kernel gathers each expert's tokens as it loads them, and multiplies by gate and up
/// in one launch. Hopper's copy engine cannot gather, so a pass packs `x` once for each slot. Its
/// kernel then takes gate and up in one launch if it applies the activation too, and otherwise in
/// two.
struct CudaExpertsPlan {
  int64_t round_tokens = 0;
  bool fuses_activation = false;
  cuda::Launch route;
  cuda::Launch gather;  ///< It has no blocks if `route` packs `x`.
  CudaGroupedProduct gate_and_up;
  cuda::Launch activate;  ///< It has no blocks if the activation is fused.
  CudaGroupedProduct down;
  cuda::Launch mix;

  // The backward pass uses these two, and products of its own, in place of `activate` and `down`.
  Cut backward;
  cuda::Launch differentiate;
};

CudaExpertsPlan make_cuda_experts_plan(const char* op, const CudaExperts& experts,
                                       const cuda::Gpu& gpu,
                                       std::optional<ForcedTile> forced = std::nullopt);

}  // namespace tilewright::mx::on_cuda
