"""The steps of a hyper-connection that come before a sublayer, as PyTorch operators."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright import _core
from tilewright.torch._library import define, dispatched, tensor
from tilewright.torch._mhc import POST_INPUTS, in_float32, post_gradients, post_inputs


def _dense_like(*tensors: Any) -> list[Any]:
    return [t.new_empty(t.shape) for t in tensors]


def _float32(like: Any, *shape: int) -> Any:
    return like.new_empty(shape, dtype=torch.float32)


# ---- Sinkhorn and the reduction, by themselves


def _save_sinkhorn(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    logits, *ctx.options = inputs
    ctx.save_for_backward(logits)


_SINKHORN_GRADIENT = define(
    "mhc_sinkhorn_backward(Tensor grad, Tensor logits, int iters, float eps) -> Tensor",
    _core.mhc_sinkhorn_backward,
    lambda grad, logits, iters, eps: logits.new_empty(logits.shape),
)
_SINKHORN = define(
    "mhc_sinkhorn(Tensor logits, int iters, float eps) -> Tensor",
    _core.mhc_sinkhorn,
    lambda logits, iters, eps: _float32(logits, *logits.shape),
    lambda ctx, grad: (_SINKHORN_GRADIENT(grad, *ctx.saved_tensors, *ctx.options), None, None),
    _save_sinkhorn,
)


def _fake_h_in(x: Any) -> Any:
    return x.new_empty((*x.shape[:-2], x.shape[-1]))


_REDUCE_GRADIENTS = define(
    "mhc_reduce_backward(Tensor grad, Tensor x, Tensor h_pre) -> (Tensor, Tensor)",
    _core.mhc_reduce_backward,
    lambda grad, x, h_pre: tuple(_dense_like(x, h_pre)),
)
_REDUCE = define(
    "mhc_reduce(Tensor x, Tensor h_pre) -> Tensor",
    _core.mhc_reduce,
    lambda x, h_pre: _fake_h_in(x),
    lambda ctx, grad: _REDUCE_GRADIENTS(grad, *ctx.saved_tensors),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@dispatched
def mhc_sinkhorn(logits: Any, *, iters: int = 20, eps: float = 1e-6) -> Any:
    return _SINKHORN(tensor("mhc_sinkhorn", "logits", logits), iters, eps)


@dispatched
def mhc_reduce(x: Any, h_pre: Any) -> Any:
    op = "mhc_reduce"
    return _REDUCE(tensor(op, "x", x), in_float32(op, "h_pre", h_pre))


# ---- The operators that project. Each returns a list, which a head's weight makes shorter, and
# which ends in the projection: all that the backward pass needs beside the inputs.

_CONNECTION = "Tensor weight, Tensor scale, Tensor bias, int iters, float eps, float norm_eps"


def _fake_last_results(x: Any, weight: Any, *_: Any) -> list[Any]:
    *tokens, n = x.shape[:-1]
    mixes = weight.shape[0]
    for_post = [] if mixes == n else [_float32(x, *tokens, n), _float32(x, *tokens, n, n)]
    return [*for_post, _float32(x, *tokens, mixes + 1)]


def _fake_pre(x: Any, *connection: Any) -> list[Any]:
    return [_fake_h_in(x), *_fake_last_results(x, *connection)]


def _run_gradients(*arguments: Any) -> list[Any]:
    grads, (x, projection, of_weight), connection = arguments[:5], arguments[5:8], arguments[8:]
    gradients = _core.mhc_pre_backward(grads, x, projection, connection, of_weight)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_gradients(*arguments: Any) -> list[Any]:
    x, _, of_weight, weight, scale, bias = arguments[5:11]
    return _dense_like(x, *([weight] if of_weight else []), scale, bias)


_GRADIENTS = define(
    "mhc_pre_backward(Tensor? grad_x, Tensor? grad_h_in, Tensor? grad_h_pre, Tensor? grad_h_post, "
    f"Tensor? grad_h_res, Tensor x, Tensor projection, bool of_weight, {_CONNECTION}) -> Tensor[]",
    _run_gradients,
    _fake_gradients,
)


def _save(ctx: Any, x: Any, projection: Any, connection: Sequence[Any], *more: Any) -> None:
    weight, scale, bias, iters, eps, norm_eps = connection
    ctx.save_for_backward(x, projection, weight, scale, bias, *more)
    ctx.options = iters, eps, norm_eps
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any,
    saved: Sequence[Any],
    h_post: Any = None,
    h_res: Any = None,
    *,
    x: Any = None,
    h_in: Any = None,
    h_pre: Any = None,
) -> tuple[Any, ...]:
    """From the gradients of what the arguments name, to those of x and the connection."""
    streams, projection, *parameters = saved
    grads = x, h_in, h_pre, h_post, h_res
    of_weight = ctx.needs_input_grad[-6]  # the inputs end in the connection
    out = _GRADIENTS(*grads, streams, projection, of_weight, *parameters, *ctx.options)
    return out[0], out[1] if of_weight else None, out[-2], out[-1], None, None, None


def _save_pre(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    _save(ctx, inputs[0], output[-1], inputs[1:])


def _save_post_pre(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    _save(ctx, output[0], output[-1], inputs[4:], *inputs[:4])


def _post_pre_backward(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
    saved = ctx.saved_tensors  # once: activation checkpointing allows no more
    new_x, *connection = _gradients(ctx, saved[:5], *grads[2:-1], x=grads[0], h_in=grads[1])
    return *post_gradients(new_x, *saved[5:]), *connection


_COEFFICIENTS = define(
    f"mhc_coefficients(Tensor x, {_CONNECTION}) -> Tensor[]",
    lambda x, *connection: list(_core.mhc_coefficients(x, connection, True)),
    lambda x, *connection: [_float32(x, *x.shape[:-1]), *_fake_last_results(x, *connection)],
    lambda ctx, grads: _gradients(ctx, ctx.saved_tensors, *grads[1:-1], h_pre=grads[0]),
    _save_pre,
)
_PRE = define(
    f"mhc_pre(Tensor x, {_CONNECTION}) -> Tensor[]",
    lambda x, *connection: list(_core.mhc_pre(x, connection, True)),
    _fake_pre,
    lambda ctx, grads: _gradients(ctx, ctx.saved_tensors, *grads[1:-1], h_in=grads[0]),
    _save_pre,
)
_POST_PRE = define(
    f"mhc_post_pre({POST_INPUTS}, {_CONNECTION}) -> Tensor[]",
    lambda x, h_res, h_out, h_post, *connection: list(
        _core.mhc_post_pre(x, h_res, h_out, h_post, connection, True)
    ),
    lambda x, h_res, h_out, h_post, *connection: [*_dense_like(x), *_fake_pre(x, *connection)],
    _post_pre_backward,
    _save_post_pre,
)


class PreWithStreams(torch.autograd.Function):
    """mhc_pre that first returns `x` itself, for mhc_post to take.

    The gradient from mhc_post then arrives here, where the kernel adds it to its own. Autograd
    would spend a pass over both on that. The sum is a new tensor, since a hook may keep the term.
    """

    @staticmethod
    def forward(ctx: Any, x: Any, *connection: Any) -> tuple[Any, ...]:
        h_in, h_post, h_res, projection = _PRE(x, *connection)
        _save(ctx, x, projection, connection)
        return x.view_as(x), h_in, h_post, h_res

    @staticmethod
    def backward(ctx: Any, x: Any, h_in: Any, h_post: Any, h_res: Any) -> tuple[Any, ...]:
        return _gradients(ctx, ctx.saved_tensors, h_post, h_res, x=x, h_in=h_in)


def _connection(
    op: str,
    weight: Any,
    scale: Any,
    bias: Any,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Any, ...]:
    named = {"weight": weight, "scale": scale, "bias": bias}
    return *(in_float32(op, name, value) for name, value in named.items()), iters, eps, norm_eps


def _public(results: list[Any]) -> Any:
    return results[0] if len(results) == 2 else tuple(results[:-1])


@dispatched
def mhc_coefficients(x: Any, *args: Any, **kwargs: Any) -> Any:
    op = "mhc_coefficients"
    return _public(_COEFFICIENTS(tensor(op, "x", x), *_connection(op, *args, **kwargs)))


@dispatched
def mhc_pre(x: Any, *args: Any, **kwargs: Any) -> Any:
    op = "mhc_pre"
    return _public(_PRE(tensor(op, "x", x), *_connection(op, *args, **kwargs)))


@dispatched
def mhc_post_pre(x: Any, h_res: Any, h_out: Any, h_post: Any, *args: Any, **kwargs: Any) -> Any:
    op = "mhc_post_pre"
    post = post_inputs(op, x, h_res, h_out, h_post)
    return _public(_POST_PRE(*post, *_connection(op, *args, **kwargs)))
