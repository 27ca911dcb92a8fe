// From the projections m of a block of tokens to their coefficients, as far as Sinkhorn's
// iterations.
#pragma once

#include "ops/mhc/sinkhorn/cpu/sinkhorn_kernels.h"

namespace tilewright::mhc::on_cpu {

struct CoefficientKernels {
  /// Turns m into h_pre, h_post and the logits of h_res, one after the other.
  void (*gates)(const SinkhornBlock& block, const MhcParameters& parameters, PerToken* values);

  /// Turns the gradients of h_pre and h_post into those of their logits. In `m` it leaves h_pre
  /// and the logits of h_res where `gates` would.
  void (*gates_backward)(const SinkhornBlock& block, const MhcParameters& parameters, PerToken* m,
                         PerToken* grad);
};

}  // namespace tilewright::mhc::on_cpu
