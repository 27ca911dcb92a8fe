"""mhc_post as a PyTorch operator."""

from typing import Any

import torch

from tilewright import _core
from tilewright.torch._library import define, dispatched, into, promoted, spared, tensor

POST_INPUTS = "Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post"


def _run_gradients(grad: Any, x: Any, h_res: Any, h_out: Any, h_post: Any) -> list[Any]:
    gradients = _core.mhc_post_backward(grad, x, h_res, h_out, h_post, None)
    return [gradient for gradient in gradients if gradient is not None]


# An operator cannot return None, so the list leaves out the gradient of an absent h_res.
_GRADIENTS = define(
    f"mhc_post_backward(Tensor grad, {POST_INPUTS}) -> Tensor[]",
    _run_gradients,
    lambda grad, *inputs: [t.new_empty(t.shape) for t in inputs if t is not None],
)


def post_gradients(grad: Any, *inputs: Any) -> tuple[Any, ...]:
    gradients = iter(_GRADIENTS(grad, *inputs))
    return tuple(None if t is None else next(gradients) for t in inputs)


_POST = define(
    f"mhc_post({POST_INPUTS}) -> Tensor",
    lambda x, h_res, h_out, h_post: _core.mhc_post(x, h_res, h_out, h_post, None),
    lambda x, h_res, h_out, h_post: x.new_empty(x.shape),
    lambda ctx, grad: post_gradients(grad, *ctx.saved_tensors),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def in_float32(op: str, argument: str, value: Any) -> Any:
    """An argument that must be float32, and that autocast may have lowered."""
    return promoted(tensor(op, argument, value), at_least=torch.float32)[0]


def post_inputs(op: str, x: Any, h_res: Any, h_out: Any, h_post: Any) -> tuple[Any, ...]:
    x, h_out = promoted(tensor(op, "x", x), tensor(op, "h_out", h_out))
    h_res = None if h_res is None else in_float32(op, "h_res", h_res)
    return x, h_res, h_out, in_float32(op, "h_post", h_post)


@dispatched
def mhc_post(x: Any, h_res: Any, h_out: Any, h_post: Any, *, out: Any = None) -> Any:
    op = "mhc_post"
    x, *rest = post_inputs(op, x, h_res, h_out, h_post)
    return into(op, out, _POST(spared(x, out), *rest))
