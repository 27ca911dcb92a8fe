// The interface of the CPU kernels that turn a block of tokens' projections m into h_pre, h_post
// and the logits that Sinkhorn's iterations start from. A *gate* is an entry of h_pre or h_post.
#pragma once

#include "ops/mhc/sinkhorn/cpu/sinkhorn_kernels.h"

namespace tilewright::mhc::on_cpu {

struct CoefficientKernels {
  /// Replaces m in `values` with h_pre, h_post and the logits of h_res, in that order.
  void (*gates)(const SinkhornBlock& block, const MhcParameters& parameters, PerToken* values);

  /// Replaces the gradients of h_pre and h_post with the gradients of their logits. It also leaves
  /// h_pre and the logits of h_res in `m`, in the same places as `gates` does.
  void (*gates_backward)(const SinkhornBlock& block, const MhcParameters& parameters, PerToken* m,
                         PerToken* grad);
};

}  // namespace tilewright::mhc::on_cpu
