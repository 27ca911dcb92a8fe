"""The few calls that the scatter, segment and gather functions come down to."""

from typing import Any, Generic

from tilewright import _core
from tilewright._adapter import to_torch
from tilewright._dispatch import with_torch_operator
from tilewright._types import SameKind

Groups = tuple[Any, Any, bool, int | None, int | None]
"""The index, its plan, whether it is an indptr, `dim` (None for the index's last axis), and the
result's size along that (None if the index must tell)."""


@with_torch_operator
def sort_index(index: Any, dim_size: int | None) -> tuple[int, Any]:
    return _core.scatter_plan(index, dim_size)


class ScatterPlan(Generic[SameKind]):
    """An index, sorted once. Pass it in place of `index` to every call that shares it: each layer,
    and its backward pass. Results are those of the index itself.

    Args:
        index: int32 or int64, on the device where it will be used. It is copied. Only an index
            with one axis is sorted ahead.
        dim_size: The number of segments. It defaults to the largest index plus one.
    """

    __slots__ = ("_dim_size", "_index", "_sorted")

    def __init__(self, index: SameKind, dim_size: int | None = None) -> None:
        self._dim_size, self._sorted = sort_index(index, dim_size)
        tensor: Any = index
        self._index = tensor.clone() if hasattr(tensor, "clone") else tensor.copy()

    @property
    def dim_size(self) -> int:
        return self._dim_size

    def to(self, device: Any) -> "ScatterPlan[Any]":
        """A plan of the same index, as a PyTorch tensor on `device`. It is sorted anew."""
        return ScatterPlan(to_torch(self._index, device), self._dim_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._index, self._dim_size)  # each kind of device sorts its own way

    def __repr__(self) -> str:
        return f"ScatterPlan(shape={tuple(self._index.shape)}, dim_size={self._dim_size})"


def by_index(index: Any, dim: int | None, dim_size: int | None) -> Groups:
    if isinstance(index, ScatterPlan):
        size = index._dim_size if dim_size is None else dim_size
        return index._index, index._sorted, False, dim, size
    return index, None, False, dim, dim_size


def by_indptr(indptr: Any) -> Groups:
    return indptr, None, True, None, None


def named_reduction(op: str, reduce: str, choices: tuple[str, ...]) -> str:
    if not isinstance(reduce, str) or reduce not in choices:
        raise ValueError(
            f"{op}: reduce must be one of {', '.join(map(repr, choices))}, got {reduce!r}"
        )
    return "sum" if reduce == "add" else reduce


@with_torch_operator
def reduce_groups(
    op: str,
    reduce: str,
    src: SameKind,
    groups: Groups,
    out: SameKind | None,
    deterministic: bool = True,
    unbiased: bool = True,
    eps: float = 0.0,
) -> tuple[SameKind, SameKind]:
    return _core.scatter_reduce(op, reduce, src, groups, out, deterministic, unbiased, eps)


@with_torch_operator
def gather_groups(op: str, src: SameKind, groups: Groups, out: SameKind | None) -> SameKind:
    return _core.scatter_expand(op, "sum", src, groups, out, None, None, None, True)


@with_torch_operator
def softmax_groups(src: SameKind, groups: Groups, log: bool, eps: float) -> SameKind:
    return _core.scatter_softmax(src, groups, log, eps)
