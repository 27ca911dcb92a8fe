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

/// Each has the shape and dtype of the input that it is named for.
struct MhcPostGradients {
  MutableTensorView x;
  std::optional<MutableTensorView> h_res;  ///< Given exactly if that input is.
  MutableTensorView h_out;
  MutableTensorView h_post;
};

/// The backward pass of mhc_post, where `grad`, like `x`, is the gradient of its result. For each
/// token:
///
///     out.x[j] = sum over i of h_res[j, i] * grad[i]      out.h_res[j, i] = dot(x[j], grad[i])
///     out.h_out = sum over i of h_post[i] * grad[i]       out.h_post[i] = dot(h_out, grad[i])
void mhc_post_backward(const TensorView& grad, const TensorView& x,
                       const std::optional<TensorView>& h_res, const TensorView& h_out,
                       const TensorView& h_post, const MhcPostGradients& out,
                       const Context& context = {});

}  // namespace tilewright
