"""The scatter, segment and gather functions as PyTorch operators.

Many functions share each operator, so its field `op` holds the name that messages should give.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright import _core, _types
from tilewright._softmax import softmax_grad_front
from tilewright._torch_private import is_inside_func_transform, is_recording, is_view
from tilewright.torch._library import tensor, twin
from tilewright.torch._operator import Context, Gradients, Operator, dense_like, with_twin
from tilewright.torch._out import copy_into, refuse_overlap
from tilewright.torch._records import Length, Record, integer


class Groups(NamedTuple):
    """Which slices along `dim` belong together."""

    index: Tensor  # type: ignore[assignment]  # It hides the method `tuple.index`.
    plan: Tensor | None
    """The index's sorted form, from a ScatterPlan."""
    is_indptr: bool
    dim: int
    size: Length | None
    """The result's length along `dim`. If it is None, the index's values decide it."""

    def with_size(self, size: int | None) -> "Groups":
        return Groups(self.index, self.plan, self.is_indptr, self.dim, size)

    def fake_segments(self, rows: Tensor) -> Tensor:
        """An empty result with one slice for each group."""
        size = torch.sym_max(self.index.shape[-1] - 1, 0) if self.is_indptr else self.size
        return self._resized(rows, size)

    def fake_rows(self, segments: Tensor) -> Tensor:
        """An empty result with one slice for each member of a group."""
        is_index_length = self.size is None and not self.is_indptr
        return self._resized(segments, self.index.shape[-1] if is_index_length else self.size)

    def _resized(self, like: Tensor, size: int | torch.SymInt | None) -> Tensor:
        shape: list[int | torch.SymInt] = list(like.shape)
        shape[self.dim] = torch.library.get_ctx().new_dynamic_size() if size is None else size
        return like.new_empty(shape)


# ---- Reductions and gathers


class _Reduced(Record):
    """What the backward pass of a reduction reads."""

    op: str
    reduce: str
    unbiased: bool
    groups: Groups
    """Its size is the length of `src`, which the gradient of `src` has too."""
    src: Tensor | None
    start: Tensor | None
    """Like `src`, it is None unless the gradient depends on the values."""
    arg: Tensor | None
    """The winners' positions, for "min" and "max"."""


class _SavedScatter(Record):
    reduced: _Reduced
    of_src: bool
    of_start: bool
    """Whether each of the two inputs needs its gradient."""


class Scatter(Operator[tuple[Tensor, Tensor]], name="scatter"):
    """Returns the reduced values, and the winners' positions for "min" and "max".

    For other reductions the positions are empty and not None, because a compiled `vmap` can loop
    only over an operator whose results are all tensors.
    """

    src: Tensor
    start: Tensor | None
    """What the user's `out` held, which joins the reduction."""
    op: str
    reduce: str
    groups: Groups
    deterministic: bool = True
    unbiased: bool = True
    eps: float = 0.0

    def has_winners(self) -> bool:
        return self.reduce in ("min", "max")

    def backward_reads_values(self) -> bool:
        return self.reduce in ("mul", "std", "logsumexp")

    def kernel(self) -> tuple[Tensor, Tensor]:
        start = self.start
        return self.reduce_into(
            None if start is None else start.clone(memory_format=torch.contiguous_format)
        )

    def reduce_into(self, out: Tensor | None) -> tuple[Tensor, Tensor]:
        options = self.deterministic, self.unbiased, self.eps
        out, arg = _core.scatter_reduce(self.op, self.reduce, self.src, self.groups, out, *options)
        return out, out.new_empty(0, dtype=torch.int64) if arg is None else arg

    def fake(self) -> tuple[Tensor, Tensor]:
        if self.start is None:
            out = self.groups.fake_segments(self.src)
        else:
            out = self.src.new_empty(self.start.shape)
        return out, out.new_empty(out.shape if self.has_winners() else 0, dtype=torch.int64)

    def save(self, result: tuple[Tensor, Tensor]) -> _SavedScatter:
        _, positions = result
        arg = positions if self.has_winners() else None
        groups = self.groups.with_size(self.src.shape[self.groups.dim])
        src, start = (self.src, self.start) if self.backward_reads_values() else (None, None)
        return _SavedScatter(
            _Reduced(self.op, self.reduce, self.unbiased, groups, src, start, arg),
            of_src=self.src.requires_grad,
            of_start=self.start is not None and self.start.requires_grad,
        )

    @staticmethod
    def backward(saved: _SavedScatter, grad: Tensor, _: object) -> Gradients:
        return {
            "src": _src_gradient(saved.reduced, grad) if saved.of_src else None,
            "start": _start_gradient(saved.reduced, grad) if saved.of_start else None,
        }


def _src_gradient(saved: _Reduced, grad: Tensor) -> Tensor:
    if saved.reduce in ("sum", "mean"):
        return Gather(grad, saved.op, saved.reduce, saved.groups).call()
    return ScatterBackward(grad, saved).call()


def _start_gradient(saved: _Reduced, grad: Tensor) -> Tensor:
    rows = saved.groups.size
    assert rows is not None
    if saved.reduce == "sum":
        return grad
    if saved.arg is not None:  # `start` has won wherever no row of `src` has.
        return grad.masked_fill(saved.arg < rows, 0)
    if saved.reduce not in ("mean", "mul"):
        raise NotImplementedError(f"{saved.op} has no gradient to what `out` held; detach it")
    # Both reductions multiply `start` by a factor, which running them on `grad` applies to it.
    src = saved.src
    if src is None:  # A mean's factor depends only on the groups' sizes, so zeros will do.
        shape = list(grad.shape)
        shape[saved.groups.dim] = rows
        src = grad.new_zeros(()).expand(shape)
    scaled, _ = Scatter(src, grad, saved.op, saved.reduce, saved.groups).call()
    return scaled


class ScatterBackward(Operator[Tensor], name="scatter_backward"):
    grad: Tensor
    saved: _Reduced

    def kernel(self) -> Tensor:
        s = self.saved
        return _core.scatter_expand(
            s.op, s.reduce, self.grad, s.groups, None, s.src, s.start, s.arg, s.unbiased
        )

    def fake(self) -> Tensor:
        return self.saved.groups.fake_rows(self.grad)


class _SavedGather(Record):
    op: str
    reduce: str
    groups: Groups


class Gather(Operator[Tensor], name="gather"):
    """The backward pass of a sum or a mean, which in turn is the backward pass of this operator.

    Both therefore have derivatives of any order.
    """

    src: Tensor
    op: str
    reduce: str
    groups: Groups

    def kernel(self) -> Tensor:
        return _core.scatter_expand(
            self.op, self.reduce, self.src, self.groups, None, None, None, None, True
        )

    def fake(self) -> Tensor:
        return self.groups.fake_rows(self.src)

    def save(self, result: Tensor) -> _SavedGather:
        segments = self.src.shape[self.groups.dim]
        return _SavedGather(self.op, self.reduce, self.groups.with_size(segments))

    @staticmethod
    def backward(saved: _SavedGather, grad: Tensor) -> Gradients:
        src, _ = Scatter(grad, None, saved.op, saved.reduce, saved.groups).call()
        return {"src": src}


# ---- A few rows into a large `out`


def _can_run_in_place(scatter: Scatter, out: Tensor) -> bool:
    """Whether to write `out` itself, where an operator would copy all of it there and back.

    That takes an eager call, and is worth it where the kernel leaves most of `out` alone.
    """
    if torch.compiler.is_compiling() or is_recording() or is_inside_func_transform():
        return False
    src, dim = scatter.src, scatter.groups.dim
    tensors = (out, src, scatter.groups.index)
    if not all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu for t in tensors):
        return False
    is_learning = torch.is_grad_enabled() and (out.requires_grad or src.requires_grad)
    if is_learning and (src.is_inference() or scatter.groups.index.is_inference()):
        return False  # Autograd may refuse to save one, and `out` must then still be whole.
    if out.dtype != src.dtype or out.ndim != src.ndim or not -src.ndim <= dim < src.ndim:
        return False  # The operator will say what is wrong.
    is_longer = out.shape[dim] > src.shape[dim]
    return is_longer and out.narrow(dim, 0, src.shape[dim]).shape == src.shape


def _scatter_in_place(scatter: Scatter, out: Tensor) -> tuple[Tensor, Tensor]:
    src, dim = scatter.src, scatter.groups.dim
    if is_view(out) or (out.is_leaf and out.requires_grad) or out.is_inference():
        # Autograd may forbid the write. An empty one makes it say so while `out` is still whole.
        out.narrow(dim, 0, 0).copy_(src.narrow(dim, 0, 0))
    with torch.no_grad():
        held = None
        if scatter.backward_reads_values():
            held = Gather(out, scatter.op, "sum", scatter.groups.with_size(src.shape[dim])).kernel()
        result = scatter.reduce_into(out)
    record: Callable[..., Tensor] = _RecordInPlace.apply
    return record(out, src, scatter.save(result).reduced, held), result[1]


class _RecordInPlace(torch.autograd.Function):
    """Tells autograd of a scatter that has just written `out`.

    `held` has a slice for each one of `src`: what `out` held in its segment.
    """

    @staticmethod
    def forward(
        ctx: Context, out: Tensor, src: Tensor, saved: _Reduced, held: Tensor | None
    ) -> Tensor:
        groups = saved.groups
        ctx.save_for_backward(groups.index, groups.plan, saved.src, saved.arg, held)
        ctx.rest = saved.op, saved.reduce, saved.unbiased, groups.dim, groups.size
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, plan, src, arg, held = ctx.saved_tensors
        op, reduce, unbiased, dim, rows = ctx.rest
        start = None
        if held is not None:  # No gradient depends on an empty segment, so those stay unwritten.
            start = grad.new_empty(grad.shape).scatter_(dim, _broadcast(index, held, dim), held)
        groups = Groups(index, plan, False, dim, rows)
        saved = _Reduced(op, reduce, unbiased, groups, src, start, arg)
        of_out, of_src, *_ = ctx.needs_input_grad
        return (
            _start_gradient(saved, grad) if of_out else None,
            _src_gradient(saved, grad) if of_src else None,
            None,
            None,
        )


def _broadcast(index: Tensor, rows: Tensor, dim: int) -> Tensor:
    """The index with an entry for each element of `rows`, as PyTorch's own scatter takes it."""
    shape = [1] * (dim % rows.ndim if index.ndim == 1 else 0) + list(index.shape)
    return index.long().reshape(shape + [1] * (rows.ndim - len(shape))).expand(rows.shape)


# ---- Softmax within groups


class _SavedSoftmax(Record):
    result: Tensor
    groups: Groups
    log: bool


class ScatterSoftmax(Operator[Tensor], name="scatter_softmax"):
    src: Tensor
    groups: Groups
    log: bool
    eps: float

    def kernel(self) -> Tensor:
        return _core.scatter_softmax(self.src, self.groups, self.log, self.eps)

    def fake(self) -> Tensor:
        return dense_like(self.src)

    def save(self, result: Tensor) -> _SavedSoftmax:
        return _SavedSoftmax(result, self.groups, self.log)

    @staticmethod
    def backward(saved: _SavedSoftmax, grad: Tensor) -> Gradients:
        return {"src": ScatterSoftmaxBackward(grad, saved).call()}


class ScatterSoftmaxBackward(Operator[Tensor], name="scatter_softmax_backward"):
    grad: Tensor
    saved: _SavedSoftmax

    def kernel(self) -> Tensor:
        saved = self.saved
        return _core.scatter_softmax_backward(self.grad, saved.result, saved.groups, saved.log)

    def fake(self) -> Tensor:
        return dense_like(self.grad)


# ---- Sorting an index, and the last step of a mean


class SortIndex(Operator[Tensor], name="scatter_plan"):
    index: Tensor
    segments: Length

    def kernel(self) -> Tensor:
        _, plan = _core.scatter_plan(self.index, self.segments, True)
        assert plan is not None  # The twin sorts only an index with one axis.
        return plan

    def fake(self) -> Tensor:
        return self.index.new_empty(self.index.shape[0] + self.segments + 1, dtype=torch.int64)


class _SavedDiv(Record):
    count: Tensor
    src: Tensor | None
    """None unless `count` needs a gradient."""


@with_twin
class ScatterMeanDiv(Operator[Tensor], name="scatter_mean_div"):
    src: Tensor
    count: Tensor

    in_place = "src"

    def kernel(self) -> Tensor:
        return _core.scatter_mean_div(self.src, self.count, None)

    def fake(self) -> Tensor:
        return dense_like(self.src)

    def backward_reads_in_place(self) -> bool:
        return self.count.requires_grad

    def save(self, result: Tensor) -> _SavedDiv:
        return _SavedDiv(self.count, self.src if self.count.requires_grad else None)

    @staticmethod
    def backward(saved: _SavedDiv, grad: Tensor) -> Gradients:
        count = saved.count
        of_src = ScatterMeanDiv(grad, count).call()
        if saved.src is None:
            return {"src": of_src}
        # The gradient of a count is -sum(grad * src) / count**2, with the sum over its row.
        rows = [part.unsqueeze(-1).flatten(count.ndim) for part in (grad, saved.src)]
        divided_once = ScatterMeanDiv(softmax_grad_front(rows[0], rows[1]), count).call()
        of_count = ScatterMeanDiv(divided_once, -count).call()
        return {"src": of_src, "count": of_count.masked_fill(count == 0, 0)}


# ---- Twins


def _groups(op: str, given: _types.Groups) -> Groups:
    index, plan, is_indptr, dim, size = given
    index = tensor(op, "indptr" if is_indptr else "index", index)
    return Groups(
        index,
        None if plan is None else tensor(op, "plan", plan),
        is_indptr,
        max(index.ndim - 1, 0) if dim is None else integer(op, "dim", dim),
        None if size is None else integer(op, "dim_size", size),
    )


def _refuse_overlap(op: str, out: object, src: Tensor, groups: Groups) -> None:
    refuse_overlap(op, out, {"src": src, "indptr" if groups.is_indptr else "index": groups.index})


@twin
def scatter_reduce(
    op: str,
    reduce: str,
    src: object,
    groups: _types.Groups,
    out: object,
    deterministic: object,
    unbiased: object,
    eps: float,
) -> tuple[Tensor, Tensor]:
    src, by = tensor(op, "src", src), _groups(op, groups)
    scatter = Scatter(src, None, op, reduce, by, bool(deterministic), bool(unbiased), eps)
    if out is not None:
        _refuse_overlap(op, out, src, by)
        if isinstance(out, Tensor) and not by.is_indptr and _can_run_in_place(scatter, out):
            return _scatter_in_place(scatter, out)
        if not by.is_indptr:  # With an indptr, `out` is overwritten and does not join in.
            scatter.start = tensor(op, "out", out).clone()  # The backward pass may need it.
    result, arg = scatter.call()
    return copy_into(op, out, result), arg


@twin
def scatter_expand(
    op: str, reduce: str, values: object, groups: _types.Groups, out: object, *for_backward: object
) -> Tensor:
    """Only gathers come here, and they pass nothing that a backward pass would have saved."""
    src, by = tensor(op, "src", values), _groups(op, groups)
    if out is not None:
        _refuse_overlap(op, out, src, by)
        by = by.with_size(tensor(op, "out", out).shape[by.dim])
    return copy_into(op, out, Gather(src, op, reduce, by).call())


@twin
def scatter_softmax(src: object, groups: _types.Groups, log: bool, eps: float) -> Tensor:
    op = "scatter_log_softmax" if log else "scatter_softmax"
    return ScatterSoftmax(tensor(op, "src", src), _groups(op, groups), log, eps).call()


@twin
def scatter_plan(
    index: object, dim_size: int | Tensor | None, always: bool
) -> tuple[int, Tensor | None]:
    op = "ScatterPlan"
    index = tensor(op, "index", index)
    if dim_size is None:
        dim_size = index.max() + 1 if index.numel() > 0 else 0
    segments = integer(op, "dim_size", dim_size)
    return segments, SortIndex(index, segments).call() if index.ndim == 1 else None
