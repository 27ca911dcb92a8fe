#pragma once

#include <optional>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// The step of a manifold-constrained hyper-connection that follows a sublayer:
///
///     out[..., i, d] = h_post[..., i] * h_out[..., d] + sum over j of h_res[..., j, i] * x[..., j,
///     d]
///
/// `x` and `out` are [..., n, D] and `h_out` is [..., D], all float32, float16 or bfloat16.
/// `h_res` [..., n, n] and `h_post` [..., n] are float32. No `h_res` means the identity.
/// `out` may be `x`.
void mhc_post(const TensorView& x, const std::optional<TensorView>& h_res, const TensorView& h_out,
              const TensorView& h_post, const MutableTensorView& out, const Context& context = {});

}  // namespace tilewright
