from tilewright import _core
from tilewright._dispatch import with_torch_operator
from tilewright._types import SameKind


@with_torch_operator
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
    return _core.mhc_post(x, h_res, h_out, h_post, out)
