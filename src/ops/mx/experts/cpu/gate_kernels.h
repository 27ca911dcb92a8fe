// The CPU kernels of the experts' gated activation.
#pragma once

#include "core/arithmetic.h"
#include "tilewright/mx.h"

namespace tilewright::mx::on_cpu {

struct GateKernels {
  void (*activate)(const GatedActivation& activation, const float* gate, const float* up,
                   float* hidden, int64_t length);

  /// On entry, `back` is the gradient of the hidden values. `gate` and `up` are overwritten with
  /// their own gradients, and `back` is multiplied by the hidden values.
  void (*differentiate)(const GatedActivation& activation, float* gate, float* up, float* back,
                        int64_t length);
};

}  // namespace tilewright::mx::on_cpu
