// Manifold-constrained hyper-connections (mHC), which widen a transformer's residual into n
// *streams* of D elements for each token. mhc_pre reduces the streams to the input of a sublayer,
// such as attention, and mhc_post mixes the sublayer's output back into the streams.
#pragma once

#include <optional>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

// ---- After a sublayer

/// The step of a manifold-constrained hyper-connection that follows a sublayer. For each token:
///
///     out[i, d] = h_post[i] * h_out[d] + sum over j of h_res[j, i] * x[j, d]
///
/// `x` and `out` are [..., n, D] and `h_out` is [..., D], all float32, float16 or bfloat16.
/// `h_res` [..., n, n] and `h_post` [..., n] are float32. No `h_res` means the identity.
/// `out` may be `x`.
void mhc_post(const TensorView& x, const std::optional<TensorView>& h_res, const TensorView& h_out,
              const TensorView& h_post, const MutableTensorView& out, const Context& context = {});

/// Each gradient has the shape and dtype of the input that it is named for.
struct MhcPostGradients {
  MutableTensorView x;
  std::optional<MutableTensorView> h_res;  ///< Given if and only if the input `h_res` is given.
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

// ---- Before a sublayer. n is at most 8, and all but the streams, h_in and logits are float32.

struct MhcOptions {
  int iters = 20;  ///< Sinkhorn iterations, from 1 to 1000. All of them run.
  float eps = 1e-6F;
  float norm_eps = 1e-6F;
};

/// Makes `logits` [..., n, n] nearly doubly stochastic: a softmax along each row, plus eps, divided
/// by (column sums + eps); then `iters` - 1 times by (row sums + eps) and by (column sums + eps).
void mhc_sinkhorn(const TensorView& logits, const MutableTensorView& out,
                  const MhcOptions& options = {}, const Context& context = {});

/// The backward pass of mhc_sinkhorn, where `grad` is the gradient of its result. `out` gets the
/// gradient of `logits`, and has their shape and dtype.
void mhc_sinkhorn_backward(const TensorView& grad, const TensorView& logits,
                           const MutableTensorView& out, const MhcOptions& options = {},
                           const Context& context = {});

/// out[..., d] = sum over j of h_pre[..., j] * x[..., j, d], for any n.
void mhc_reduce(const TensorView& x, const TensorView& h_pre, const MutableTensorView& out,
                const Context& context = {});

/// Each gradient has the shape and dtype of the input that it is named for.
struct MhcReduceGradients {
  MutableTensorView x;
  MutableTensorView h_pre;
};

/// The backward pass of mhc_reduce. For each token, out.x[j] = h_pre[j] * grad and out.h_pre[j] =
/// dot(x[j], grad).
void mhc_reduce_backward(const TensorView& grad, const TensorView& x, const TensorView& h_pre,
                         const MhcReduceGradients& out, const Context& context = {});

/// The learned parameters of one connection. R is n(n + 2), a row for each coefficient. A model's
/// *head*, the final reduction, computes only h_pre: it has R = n, and may have a single scale.
struct MhcParameters {
  TensorView weight;  ///< [R, nD]
  TensorView scale;   ///< [3]
  TensorView bias;    ///< [R]
};

/// Each output is written only if it is given.
struct MhcCoefficients {
  std::optional<MutableTensorView> h_pre = std::nullopt;   ///< [..., n]
  std::optional<MutableTensorView> h_post = std::nullopt;  ///< [..., n]
  std::optional<MutableTensorView> h_res = std::nullopt;   ///< [..., n, n]

  /// [..., R + 1], saved for the backward pass: m of mhc_coefficients, followed by the factor that
  /// normalised m.
  std::optional<MutableTensorView> projection = std::nullopt;
};

/// The coefficients that a token's streams `x` [..., n, D] choose for themselves:
///
///     m      = weight * flat(x) / sqrt(mean(x * x) + norm_eps)
///     h_pre  = sigmoid(scale[0] * m[:n] + bias[:n]) + eps
///     h_post = 2 * sigmoid(scale[1] * m[n:2n] + bias[n:2n])
///     h_res  = mhc_sinkhorn(scale[2] * m[2n:] + bias[2n:], as n rows of n)
void mhc_coefficients(const TensorView& x, const MhcParameters& parameters,
                      const MhcCoefficients& out, const MhcOptions& options = {},
                      const Context& context = {});

/// mhc_coefficients, and mhc_reduce into the sublayer's input `h_in` [..., D], in one pass.
void mhc_pre(const TensorView& x, const MhcParameters& parameters, const MutableTensorView& h_in,
             const MhcCoefficients& out, const MhcOptions& options = {},
             const Context& context = {});

/// mhc_post into `new_x`, which may be `x`, and then mhc_pre of `new_x`, in one pass.
void mhc_post_pre(const TensorView& x, const std::optional<TensorView>& h_res,
                  const TensorView& h_out, const TensorView& h_post,
                  const MhcParameters& parameters, const MutableTensorView& new_x,
                  const MutableTensorView& h_in, const MhcCoefficients& out,
                  const MhcOptions& options = {}, const Context& context = {});

/// The gradients that reach mhc_pre or mhc_coefficients. An absent gradient counts as zero.
struct MhcIncomingGradients {
  std::optional<TensorView> x = std::nullopt;  ///< From the streams' other uses, such as mhc_post.
  std::optional<TensorView> h_in = std::nullopt;
  std::optional<TensorView> h_pre = std::nullopt;
  std::optional<TensorView> h_post = std::nullopt;
  std::optional<TensorView> h_res = std::nullopt;
};

/// Each gradient has the shape and dtype of the input that it is named for. `x` may be the same
/// tensor as the incoming gradient `x`.
struct MhcPreGradients {
  MutableTensorView x;
  std::optional<MutableTensorView> weight;  ///< Optional, because it is a third of the work.
  MutableTensorView scale;
  MutableTensorView bias;
};

/// The backward pass of mhc_pre and mhc_coefficients, from the `projection` that they wrote. For
/// the backward pass of mhc_post_pre, call this on `new_x`, and then mhc_post_backward on `out.x`.
void mhc_pre_backward(const MhcIncomingGradients& grad, const TensorView& x,
                      const MhcParameters& parameters, const TensorView& projection,
                      const MhcPreGradients& out, const MhcOptions& options = {},
                      const Context& context = {});

}  // namespace tilewright
