"""softmax_grad_front and softmax_grad as PyTorch operators."""

from collections.abc import Callable
from typing import Any

import torch

from tilewright import _core
from tilewright.torch._library import define, dispatched, into, promoted, spared, tensor


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    dy, y, ctx.dim = inputs
    ctx.save_for_backward(dy, y)


def _define(name: str, fake: Callable[..., Any]) -> Any:
    run = getattr(_core, name)
    gradients = define(
        f"{name}_backward(Tensor grad, Tensor dy, Tensor y, int dim) -> (Tensor, Tensor)",
        getattr(_core, f"{name}_backward"),
        lambda grad, dy, y, dim: (dy.new_empty(dy.shape), dy.new_empty(dy.shape)),
    )
    return define(
        f"{name}(Tensor dy, Tensor y, int dim) -> Tensor",
        lambda dy, y, dim: run(dy, y, dim, None),
        fake,
        lambda ctx, grad: (*gradients(grad, *ctx.saved_tensors, ctx.dim), None),
        _save,
    )


def _fake_front(dy: Any, y: Any, dim: int) -> Any:
    shape = [size for axis, size in enumerate(dy.shape) if axis != dim % dy.ndim]
    return dy.new_empty(shape, dtype=torch.float32)


_FRONT = _define("softmax_grad_front", _fake_front)
_GRADIENT = _define("softmax_grad", lambda dy, y, dim: dy.new_empty(dy.shape))


@dispatched
def softmax_grad_front(dy: Any, y: Any, *, dim: int = -1, out: Any = None) -> Any:
    op = "softmax_grad_front"
    dy, y = promoted(tensor(op, "dy", dy), tensor(op, "y", y))
    return into(op, out, _FRONT(dy, y, dim))


@dispatched
def softmax_grad(dy: Any, y: Any, *, dim: int = -1, out: Any = None) -> Any:
    op = "softmax_grad"
    dy, y = promoted(tensor(op, "dy", dy), tensor(op, "y", y))
    return into(op, out, _GRADIENT(spared(dy, out), y, dim))
