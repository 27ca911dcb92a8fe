// The experts' gated activation, for the kernels of every back end and for the reference.
#pragma once

#include "core/anywhere.h"
#include "tilewright/mx.h"

namespace tilewright::mx {

template <class Real>
struct Gated {
  Real hidden;
  Real by_gate;  ///< The derivatives of `hidden`, which cost nothing unless they are used.
  Real by_up;
};

/// `Real` may be a vector. A NaN passes through the limits.
template <class Real, class Sigmoid>
TILEWRIGHT_ANYWHERE Gated<Real> apply_gate_with(const GatedActivation& activation, Real gate,
                                                Real up, Sigmoid sigmoid_of) {
  const Real limit = Real{} + activation.limit;
  const Real g = gate > limit ? limit : gate;
  const Real below = up > limit ? limit : up;
  const Real u = (below < -limit ? -limit : below) + activation.up_offset;
  const Real slope = g * activation.alpha;
  const Real sigmoid = sigmoid_of(slope);
  const Real swish = g * sigmoid;
  return {swish * u, gate > limit ? Real{} : sigmoid * (1 + (slope * (1 - sigmoid))) * u,
          (up < 0 ? -up : up) > limit ? Real{} : swish};
}

/// `exp` may overflow to Inf.
template <class Real, class Exp>
TILEWRIGHT_ANYWHERE Gated<Real> apply_gate(const GatedActivation& activation, Real gate, Real up,
                                           Exp exp) {
  return apply_gate_with(activation, gate, up,
                         [&](Real slope) -> Real { return 1 / (1 + exp(-slope)); });
}

}  // namespace tilewright::mx
