"""mhc_post as a PyTorch operator."""

from typing import Any

import torch

from tilewright import _core
from tilewright.torch._library import define, dispatched, into, promoted, spared, tensor

_INPUTS = "Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post"


def _run_gradients(grad: Any, x: Any, h_res: Any, h_out: Any, h_post: Any) -> list[Any]:
    gradients = _core.mhc_post_backward(grad, x, h_res, h_out, h_post, None)
    return [gradient for gradient in gradients if gradient is not None]


# An operator cannot return None, so the list leaves out the gradient of an absent h_res.
_GRADIENTS = define(
    f"mhc_post_backward(Tensor grad, {_INPUTS}) -> Tensor[]",
    _run_gradients,
    lambda grad, *inputs: [t.new_empty(t.shape) for t in inputs if t is not None],
)


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    inputs = ctx.saved_tensors
    gradients = iter(_GRADIENTS(grad, *inputs))
    return tuple(None if t is None else next(gradients) for t in inputs)


_POST = define(
    f"mhc_post({_INPUTS}) -> Tensor",
    lambda x, h_res, h_out, h_post: _core.mhc_post(x, h_res, h_out, h_post, None),
    lambda x, h_res, h_out, h_post: x.new_empty(x.shape),
    _backward,
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _coefficients(argument: str, value: Any) -> Any:
    return promoted(tensor("mhc_post", argument, value), at_least=torch.float32)[0]


@dispatched
def mhc_post(x: Any, h_res: Any, h_out: Any, h_post: Any, *, out: Any = None) -> Any:
    op = "mhc_post"
    x, h_out = promoted(tensor(op, "x", x), tensor(op, "h_out", h_out))
    h_res = None if h_res is None else _coefficients("h_res", h_res)
    return into(op, out, _POST(spared(x, out), h_res, h_out, _coefficients("h_post", h_post)))
