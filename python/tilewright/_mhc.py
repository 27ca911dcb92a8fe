"""The steps of a manifold-constrained hyper-connection (mHC), before and after a sublayer."""

from tilewright import _core
from tilewright._dispatch import routed
from tilewright._types import OneOrSeveral, SameKind

_mhc_post = routed(_core.mhc_post)
_mhc_sinkhorn = routed(_core.mhc_sinkhorn)
_mhc_reduce = routed(_core.mhc_reduce)
_mhc_coefficients = routed(_core.mhc_coefficients)
_mhc_pre = routed(_core.mhc_pre)
_mhc_post_pre = routed(_core.mhc_post_pre)


def mhc_post(
    x: SameKind,
    h_res: SameKind | None,
    h_out: SameKind,
    h_post: SameKind,
    *,
    out: SameKind | None = None,
) -> SameKind:
    """The step of a manifold-constrained hyper-connection that follows a sublayer.

        out[..., i, :] = h_post[..., i] * h_out + sum over j of h_res[..., j, i] * x[..., j, :]

    Note that `h_res` is applied transposed.

    Args:
        x: The n residual streams, [..., n, D].
        h_res: How the streams mix, float32 [..., n, n]. None means the identity.
        h_out: The sublayer's output, [..., D], with the dtype of `x`.
        h_post: How much of that each stream takes, float32 [..., n].
        out: Where to write the result. It may be `x`.

    Returns:
        The new streams, with the shape and dtype of `x`.
    """
    return _mhc_post(x, h_res, h_out, h_post, out)


def mhc_sinkhorn(logits: SameKind, *, iters: int = 20, eps: float = 1e-6) -> SameKind:
    """Makes square matrices nearly doubly stochastic.

    A softmax along each row, plus eps, is divided by (column sums + eps), and then `iters` - 1
    times by (row sums + eps) and by (column sums + eps).

    Args:
        logits: [..., n, n], with n at most 8.
        iters: From 1 to 1000. All of them run, and all are differentiated.

    Returns:
        float32 [..., n, n].
    """
    return _mhc_sinkhorn(logits, iters, eps)


def mhc_reduce(x: SameKind, h_pre: SameKind) -> SameKind:
    """Mixes the streams into a sublayer's input: the sum over j of h_pre[..., j] * x[..., j, :].

    Args:
        x: The n residual streams, [..., n, D].
        h_pre: float32 [..., n].

    Returns:
        [..., D], with the dtype of `x`.
    """
    return _mhc_reduce(x, h_pre)


def mhc_coefficients(
    x: SameKind,
    weight: SameKind,
    scale: SameKind,
    bias: SameKind,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> OneOrSeveral:
    """The coefficients that each token's streams choose for themselves.

        m      = weight @ flat(x) / sqrt(mean(x * x) + norm_eps)
        h_pre  = sigmoid(scale[0] * m[:n] + bias[:n]) + eps
        h_post = 2 * sigmoid(scale[1] * m[n:2n] + bias[n:2n])
        h_res  = mhc_sinkhorn(scale[2] * m[2n:] + bias[2n:], as n rows of n)

    Args:
        x: The residual streams, [..., n, D], with n from 1 to 8.
        weight: float32 [n(n + 2), nD]. That of a model's head is [n, nD].
        scale: float32 [3]. A head's may be [1].
        bias: float32, one for each row of `weight`.
        iters, eps: As for `mhc_sinkhorn`.

    Returns:
        h_pre [..., n], h_post [..., n] and h_res [..., n, n], in float32. For a head, h_pre alone.
    """
    return _mhc_coefficients(x, (weight, scale, bias, iters, eps, norm_eps), False)


def mhc_pre(
    x: SameKind,
    weight: SameKind,
    scale: SameKind,
    bias: SameKind,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> OneOrSeveral:
    """The step of a hyper-connection that comes before a sublayer.

    It is `mhc_coefficients`, whose arguments it takes, and `mhc_reduce`, in one pass over `x`.

    Returns:
        The sublayer's input h_in [..., D], with the dtype of `x`, and the h_post and h_res that
        `mhc_post` takes. For a head, h_in alone.
    """
    return _mhc_pre(x, (weight, scale, bias, iters, eps, norm_eps), False)


def mhc_post_pre(
    x: SameKind,
    h_res: SameKind | None,
    h_out: SameKind,
    h_post: SameKind,
    weight: SameKind,
    scale: SameKind,
    bias: SameKind,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> OneOrSeveral:
    """One sublayer's `mhc_post` and the next one's `mhc_pre`, in one pass.

    Returns:
        The new streams, and then their h_in, h_post and h_res. For a head, the streams and h_in.
    """
    connection = weight, scale, bias, iters, eps, norm_eps
    return _mhc_post_pre(x, h_res, h_out, h_post, connection, False)
