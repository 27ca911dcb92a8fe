#pragma once

#include "ops/mx/convert/cpu/convert_kernels.h"

namespace tilewright::mx {

struct GateKernels {
  /// `hidden` is float32 or bfloat16.
  void (*activate)(const FloatRow& hidden, const GatedActivation& activation, const float* gate,
                   const float* up);

  /// `back` is the gradient of the hidden values. `gate` and `up` become their own gradients, and
  /// `back` is multiplied by the hidden values.
  void (*differentiate)(const GatedActivation& activation, float* gate, float* up, float* back,
                        int64_t length);
};

}  // namespace tilewright::mx
