"""The expert block as a PyTorch operator."""

import math
from typing import Any

import torch

from tilewright import _core
from tilewright.torch._library import define, dispatched, gradients_by_name, tensor
from tilewright.torch._mx import any_requires_grad, float_dtype, parts, parts_schema, take_parts

_MATRICES = ("gate", "up", "down")
_BLOCK = ", ".join(
    [
        "Tensor x, Tensor index, Tensor weight",
        *map(parts_schema, _MATRICES),
        *(f"Tensor? {m}_bias" for m in _MATRICES),
        "float alpha, float limit, float up_offset, SymInt first_expert, SymInt? total_experts",
    ]
)


def _nested(block: tuple[Any, ...]) -> tuple[Any, ...]:
    """With each matrix as one tuple, as the extension takes them."""
    x, index, weight, *experts = block
    return x, index, weight, *take_parts(experts, len(_MATRICES))


def _run_gradients(grad: Any, *arguments: Any) -> list[Any]:
    x_dtype, weight_dtype = arguments[-2:]
    gradients = _core.mx_experts_backward(grad, _nested(arguments[:-2]), x_dtype, weight_dtype)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_gradients(grad: Any, x: Any, index: Any, weight: Any, *arguments: Any) -> list[Any]:
    wanted = zip((x, weight), arguments[-2:], strict=True)
    return [t.new_empty(t.shape, dtype=dtype) for t, dtype in wanted if dtype is not None]


# The gradients of x and of weight, or those of them that have a dtype.
_GRADIENTS = define(
    f"mx_experts_backward(Tensor grad, {_BLOCK}, ScalarType? x_dtype, ScalarType? weight_dtype)"
    " -> Tensor[]",
    _run_gradients,
    _fake_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    block = inputs[:-2]
    x, _, weight, *experts = block
    ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in block))
    ctx.settings = [None if torch.is_tensor(value) else value for value in block]
    ctx.dtypes = [t.dtype if t.requires_grad else None for t in (x, weight)]
    ctx.experts_need_gradient = any_requires_grad(experts)


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    if ctx.experts_need_gradient:
        raise NotImplementedError(
            "mx_experts has no derivative for the experts' matrices and biases, "
            "or for a matrix's tensor_scale; freeze them"
        )
    pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
    block = [setting if saved is None else saved for saved, setting in pairs]
    gradients = iter(_GRADIENTS(grad, *block, *ctx.dtypes))
    x, weight = (None if dtype is None else next(gradients) for dtype in ctx.dtypes)
    return gradients_by_name(_EXPERTS, x=x, weight=weight)


_EXPERTS = define(
    f"mx_experts({_BLOCK}, ScalarType out_dtype, str precision) -> Tensor",
    lambda *arguments: _core.mx_experts(_nested(arguments[:-2]), arguments[-2], arguments[-1]),
    lambda x, *arguments: x.new_empty(x.shape, dtype=arguments[-2]),
    _backward,
    _save,
)


@dispatched
def mx_experts(
    x: Any,
    index: Any,
    weight: Any,
    gate: Any,
    up: Any,
    down: Any,
    *,
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    alpha: float = 1.0,
    limit: float = math.inf,
    up_offset: float = 0.0,
    first_expert: int = 0,
    total_experts: int | None = None,
    out_dtype: Any = None,
    precision: str = "exact",
) -> Any:
    op = "mx_experts"
    biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    return _EXPERTS(
        tensor(op, "x", x),
        tensor(op, "index", index),
        tensor(op, "weight", weight),
        *parts(op, "gate", gate),
        *parts(op, "up", up),
        *parts(op, "down", down),
        *[None if bias is None else tensor(op, name, bias) for name, bias in biases.items()],
        alpha,
        limit,
        up_offset,
        first_expert,
        total_experts,
        float_dtype(op, "out_dtype", out_dtype),
        precision,
    )
