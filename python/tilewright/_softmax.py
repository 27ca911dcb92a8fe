"""Softmax's backward pass, whole and as its first half."""

from tilewright import _core
from tilewright._dispatch import routed
from tilewright._types import SameKind

_softmax_grad_front = routed(_core.softmax_grad_front)
_softmax_grad = routed(_core.softmax_grad)


def softmax_grad_front(
    dy: SameKind, y: SameKind, *, dim: int = -1, out: SameKind | None = None
) -> SameKind:
    """The first half of softmax's backward pass, which is also FlashAttention's delta.

        z = sum(dy * y, dim)

    Args:
        dy: The gradient of the softmax's output.
        y: The softmax's output, with the shape and dtype of `dy`.
        dim: The axis of the softmax.
        out: Where to write z.

    Returns:
        z as float32, with the shape of `dy` less `dim`.
    """
    return _softmax_grad_front(dy, y, dim, out)


def softmax_grad(
    dy: SameKind, y: SameKind, *, dim: int = -1, out: SameKind | None = None
) -> SameKind:
    """Softmax's backward pass.

        dx = y * (dy - sum(dy * y, dim, keepdims=True))

    Args:
        dy: The gradient of the softmax's output.
        y: The softmax's output, with the shape and dtype of `dy`.
        dim: The axis of the softmax.
        out: Where to write dx. It may be `dy`.

    Returns:
        dx, with the shape and dtype of `dy`.
    """
    return _softmax_grad(dy, y, dim, out)
