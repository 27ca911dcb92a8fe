// The checks that the products share: plain, grouped, and the experts'.
#pragma once

#include "ops/mx/matmul/matmul_backward.h"

namespace tilewright::mx {

/// Returns the shape of `a`, [..., K].
Dims check_activations(Checks& check, const Activations& a);

/// Returns the shape of `b`, which must be [N, K], or [E, N, K] if it is `grouped`. Checks the
/// bias.
Dims check_weights(Checks& check, const MatmulInputs& inputs, bool grouped);

void check_result(Checks& check, const MatmulInputs& inputs, const Dims& shape,
                  const TensorView& out);

/// A gradient without elements is as good as one that is not wanted, so no back end sees it.
std::optional<MutableTensorView> unless_empty(const std::optional<MutableTensorView>& gradient);

}  // namespace tilewright::mx
