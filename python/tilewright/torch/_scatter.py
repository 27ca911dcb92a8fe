"""The scatter family as PyTorch operators, with their gradients."""

from typing import Any

import torch

from tilewright import _core
from tilewright._scatter_calls import Groups
from tilewright._softmax import softmax_grad_front
from tilewright.torch._library import define, dispatched, into, tensor

_GROUPS = "Tensor index, Tensor? plan, bool is_indptr, int dim, SymInt? size"


def _size(size: Any) -> Any:
    """It is often a tensor, such as `index.max() + 1`."""
    if size is None or isinstance(size, (int, float, torch.SymInt)):  # the operator refuses a float
        return size
    return int(size)


def _groups(op: str, groups: Groups) -> Groups:
    given, plan, is_indptr, dim, size = groups
    index = tensor(op, "indptr" if is_indptr else "index", given)
    plan = None if plan is None else tensor(op, "plan", plan)
    return index, plan, is_indptr, max(index.ndim - 1, 0) if dim is None else dim, _size(size)


def _resized(like: Any, dim: int, size: Any) -> Any:
    """Without a size, the index decides it when the graph runs."""
    shape = list(like.shape)
    shape[dim] = torch.library.get_ctx().new_dynamic_size() if size is None else size
    return like.new_empty(shape)


def _reduce(
    src: Any,
    start: Any,
    op: str,
    reduce: str,
    deterministic: bool,
    unbiased: bool,
    eps: float,
    *groups: Any,
) -> tuple[Any, Any]:
    out = None if start is None else start.clone(memory_format=torch.contiguous_format)
    result, arg = _core.scatter_reduce(op, reduce, src, groups, out, deterministic, unbiased, eps)
    return result, src.new_empty(0, dtype=torch.int64) if arg is None else arg


def _fake_reduce(src: Any, start: Any, op: str, reduce: str, *rest: Any) -> tuple[Any, Any]:
    index, _, is_indptr, dim, size = rest[-5:]
    if is_indptr:
        size = torch.sym_max(index.shape[-1] - 1, 0)
    out = _resized(src, dim, size) if start is None else src.new_empty(start.shape)
    return out, out.new_empty(out.shape if reduce in ("min", "max") else 0, dtype=torch.int64)


def _save_reduce(ctx: Any, inputs: Any, output: Any) -> None:
    src, start, ctx.op, ctx.reduce, _, ctx.unbiased, _, index, plan, ctx.is_indptr, ctx.dim, _ = (
        inputs
    )
    ctx.shape = src.shape
    values = (src, start) if ctx.reduce in ("mul", "std", "logsumexp") else (None, None)
    ctx.save_for_backward(index, plan, *values, output[1] if ctx.reduce in ("min", "max") else None)


def _start_gradient(ctx: Any, grad: Any, src: Any, arg: Any, groups: Groups) -> Any:
    """To what `out` held before the call."""
    if ctx.reduce == "sum":
        return grad
    if ctx.reduce in ("min", "max"):
        return grad.masked_fill(arg < ctx.shape[ctx.dim], 0)
    if ctx.reduce not in ("mean", "mul"):
        raise NotImplementedError(f"{ctx.op} has no gradient to what `out` held; detach it")
    values = grad.new_zeros(()).expand(ctx.shape) if src is None else src
    return _REDUCE(values, grad, ctx.op, ctx.reduce, True, True, 0.0, *groups)[0]


def _reduce_backward(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    index, plan, src, start, arg = ctx.saved_tensors
    groups = index, plan, ctx.is_indptr, ctx.dim, ctx.shape[ctx.dim]
    to_src = to_start = None
    if ctx.needs_input_grad[0] and ctx.reduce in ("sum", "mean"):
        to_src = _GATHER(grad, ctx.op, ctx.reduce, *groups)
    elif ctx.needs_input_grad[0]:
        to_src = _REDUCE_BACKWARD(grad, ctx.op, ctx.reduce, src, start, arg, ctx.unbiased, *groups)
    if ctx.needs_input_grad[1]:
        to_start = _start_gradient(ctx, grad, src, arg, groups)
    return to_src, to_start, *[None] * 10


_REDUCE = define(
    "scatter(Tensor src, Tensor? start, str op, str reduce, bool deterministic, bool unbiased, "
    f"float eps, {_GROUPS}) -> (Tensor, Tensor)",
    _reduce,
    _fake_reduce,
    _reduce_backward,
    _save_reduce,
)


def _fake_expand(values: Any, *rest: Any) -> Any:
    index, _, is_indptr, dim, size = rest[-5:]
    return _resized(values, dim, index.shape[-1] if size is None and not is_indptr else size)


def _save_gather(ctx: Any, inputs: Any, output: Any) -> None:
    src, ctx.op, ctx.reduce, index, plan, ctx.is_indptr, ctx.dim, _ = inputs
    ctx.segments = src.shape[ctx.dim]
    ctx.save_for_backward(index, plan)


def _gather_backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    groups = *ctx.saved_tensors, ctx.is_indptr, ctx.dim, ctx.segments
    return _REDUCE(grad, None, ctx.op, ctx.reduce, True, True, 0.0, *groups)[0], *[None] * 7


# A sum or a mean and this are each other's backward pass, so both have derivatives of any order.
_GATHER = define(
    f"gather(Tensor src, str op, str reduce, {_GROUPS}) -> Tensor",
    lambda src, op, reduce, *groups: _core.scatter_expand(
        op, reduce, src, groups, None, None, None, None, True
    ),
    _fake_expand,
    _gather_backward,
    _save_gather,
)

_REDUCE_BACKWARD = define(
    "scatter_backward(Tensor grad, str op, str reduce, Tensor? src, Tensor? start, Tensor? arg, "
    f"bool unbiased, {_GROUPS}) -> Tensor",
    lambda grad, op, reduce, *rest: _core.scatter_expand(
        op, reduce, grad, rest[4:], None, *rest[:4]
    ),
    _fake_expand,
)


def _save_softmax(ctx: Any, inputs: Any, output: Any) -> None:
    _, ctx.log, _, index, plan, *ctx.rest = inputs
    ctx.save_for_backward(output, index, plan)


def _softmax_backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    result, index, plan = ctx.saved_tensors
    return _SOFTMAX_BACKWARD(grad, result, ctx.log, index, plan, *ctx.rest), *[None] * 7


def _like_first(first: Any, *_: Any) -> Any:
    return first.new_empty(first.shape)


_SOFTMAX = define(
    f"scatter_softmax(Tensor src, bool log, float eps, {_GROUPS}) -> Tensor",
    lambda src, log, eps, *groups: _core.scatter_softmax(src, groups, log, eps),
    _like_first,
    _softmax_backward,
    _save_softmax,
)

_SOFTMAX_BACKWARD = define(
    f"scatter_softmax_backward(Tensor grad, Tensor result, bool log, {_GROUPS}) -> Tensor",
    lambda grad, result, log, *groups: _core.scatter_softmax_backward(grad, result, groups, log),
    _like_first,
)

_PLAN = define(
    "scatter_plan(Tensor index, SymInt segments) -> Tensor",
    lambda index, segments: _core.scatter_plan(index, segments)[1],
    lambda index, segments: index.new_empty(index.shape[0] + segments + 1, dtype=torch.int64),
)


def _save_div(ctx: Any, inputs: Any, output: Any) -> None:
    src, count = inputs
    ctx.save_for_backward(count, src if count.requires_grad else None)


def _div_backward(ctx: Any, grad: Any) -> tuple[Any, Any]:
    count, src = ctx.saved_tensors
    if src is None:
        return _DIV(grad, count), None
    rows = [part.unsqueeze(-1).flatten(count.ndim) for part in (grad, src)]
    to_count = _DIV(_DIV(softmax_grad_front(*rows), count), -count)
    return _DIV(grad, count), to_count.masked_fill(count == 0, 0)


_DIV = define(
    "scatter_mean_div(Tensor src, Tensor count) -> Tensor",
    lambda src, count: _core.scatter_mean_div(src, count, None),
    _like_first,
    _div_backward,
    _save_div,
)


@dispatched
def scatter_mean_div(src: Any, count: Any, *, out: Any = None) -> Any:
    op = "scatter_mean_div"
    src, count = tensor(op, "src", src), tensor(op, "count", count)
    saved_then_overwritten = out is not None and count.requires_grad
    return into(op, out, _DIV(src.clone() if saved_then_overwritten else src, count))


@dispatched
def reduce_groups(
    op: str,
    reduce: str,
    src: Any,
    groups: Groups,
    out: Any,
    deterministic: bool = True,
    unbiased: bool = True,
    eps: float = 0.0,
) -> tuple[Any, Any]:
    # A copy, since the backward pass may need what `out` held.
    start = None if out is None or groups[2] else tensor(op, "out", out).clone()
    options = bool(deterministic), bool(unbiased), eps
    result, arg = _REDUCE(tensor(op, "src", src), start, op, reduce, *options, *_groups(op, groups))
    return into(op, out, result), arg


@dispatched
def gather_groups(op: str, src: Any, groups: Groups, out: Any) -> Any:
    index, plan, is_indptr, dim, _ = _groups(op, groups)
    size = None if out is None else tensor(op, "out", out).shape[dim]
    return into(
        op, out, _GATHER(tensor(op, "src", src), op, "sum", index, plan, is_indptr, dim, size)
    )


@dispatched
def softmax_groups(src: Any, groups: Groups, log: bool, eps: float) -> Any:
    op = "scatter_log_softmax" if log else "scatter_softmax"
    return _SOFTMAX(tensor(op, "src", src), log, eps, *_groups(op, groups))


@dispatched
def sort_index(index: Any, dim_size: Any) -> tuple[Any, Any]:
    index = tensor("ScatterPlan", "index", index)
    if dim_size is None:
        dim_size = index.max() + 1 if index.numel() > 0 else 0
    dim_size = _size(dim_size)
    return dim_size, _PLAN(index, dim_size) if index.ndim == 1 else None
