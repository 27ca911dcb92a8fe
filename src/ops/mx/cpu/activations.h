// The activations of mx_matmul, converted once into the form that its kernels multiply.
#pragma once

#include "cpu/call.h"
#include "ops/mx/cpu/matmul_kernels.h"
#include "ops/mx/mx.h"

namespace tilewright::mx {

/// [panel][word][token], with K padded by zeros to whole blocks and M to whole panels.
struct PackedActivations {
  const Word* words;
  int64_t panel_tokens;
  int64_t panel_stride;
  int64_t block_words;

  /// `token` starts a panel and `k` a block.
  const Word* at(int64_t token, int64_t k) const {
    return words + (token / panel_tokens * panel_stride) +
           (k / block_size * block_words * panel_tokens);
  }
};

PackedActivations pack_activations(cpu::Call& call, const Activations& a, const Shape& shape,
                                   const Multiplier& multiplier, int64_t panel_tokens);

}  // namespace tilewright::mx
