// The activations of mx_matmul, converted once into the form that its kernels multiply.
#pragma once

#include <span>

#include "ops/mx/matmul/cpu/float_rows.h"
#include "ops/mx/matmul/matmul_plan.h"

namespace tilewright::mx {

/// [panel][word][token], with K padded by zeros to whole steps and the rows to whole panels.
struct PackedActivations {
  Word* words = nullptr;
  Range rows;  ///< Of the source. Tokens count from the first.
  int64_t panel_tokens;
  int64_t panel_stride;
  const PathKernels* path;

  int64_t panels() const { return ceil_div(rows.size(), panel_tokens); }

  /// `token` starts a panel and `k` a step.
  Word* at(int64_t token, int64_t k) const {
    return words + (token / panel_tokens * panel_stride) +
           (k / path->step * path->step_words * panel_tokens);
  }
};

/// What the path of `plan` multiplies, still without its memory.
PackedActivations packed_layout(const MatmulPlan& plan, const MatmulKernels& kernels,
                                const Multiplier& multiplier, Range rows);

void pack_activations(const cpu::Call& call, const RowReader& a, int64_t k,
                      std::span<const PackedActivations> parts);

}  // namespace tilewright::mx
