// The checks that the products share: plain, grouped, and the experts'.
#pragma once

#include <span>

#include "ops/mx/matmul/matmul_backward.h"

namespace tilewright::mx {

/// Returns the shape of `a`, [..., K].
Dims check_activations(Checks& check, const Activations& a);

/// Returns the shape of `b`, which must be [N, K], or [E, N, K] if it is `grouped`. Checks the
/// bias.
Dims check_weights(Checks& check, const MatmulInputs& inputs, bool grouped);

void check_result(Checks& check, const MatmulInputs& inputs, const Dims& shape,
                  const TensorView& out);

struct WantedGradient {
  const char* name;
  std::optional<MutableTensorView>& view;
  Dims shape;
};

/// Checks the two outputs of a backward pass, and drops any without elements. Returns whether one
/// is left.
bool check_gradients(Checks& check, const WantedGradient& first, const WantedGradient& second,
                     std::span<const Argument> inputs);

}  // namespace tilewright::mx
