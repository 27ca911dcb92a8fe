"""ScatterPlan, and the few calls of the extension that all scatter functions come down to."""

from typing import TYPE_CHECKING, Generic

from tilewright import _core
from tilewright._adapter import is_torch_tensor, to_torch
from tilewright._dispatch import routed
from tilewright._types import Device, Groups, HeldKind, SameKind, Tensor

if TYPE_CHECKING:
    import torch

_scatter_plan = routed(_core.scatter_plan, differentiable=False)
_scatter_reduce = routed(_core.scatter_reduce)
_scatter_expand = routed(_core.scatter_expand)
softmax_groups = routed(_core.scatter_softmax)


class ScatterPlan(Generic[HeldKind]):
    """An index, sorted once. Pass it in place of `index` to every call that shares it: each layer,
    and its backward pass. Results are those of the index itself.

    Args:
        index: int32 or int64, on the device where it will be used. It is copied. Only an index
            with one axis is sorted ahead, and on the CPU not one that is far shorter than
            `dim_size`.
        dim_size: The number of segments. It defaults to the largest index plus one.
    """

    __slots__ = ("_dim_size", "_index", "_sorted")

    def __init__(self, index: HeldKind, dim_size: int | None = None) -> None:
        self._dim_size, self._sorted = _scatter_plan(index, dim_size, False)
        given: Tensor = index
        self._index: Tensor = given.clone() if is_torch_tensor(given) else given.copy()

    @property
    def dim_size(self) -> int:
        return self._dim_size

    def to(self, device: Device) -> "ScatterPlan[torch.Tensor]":
        """A plan of the same index, as a PyTorch tensor on `device`. It is sorted anew."""
        return ScatterPlan(to_torch(self._index, device), self._dim_size)

    def __reduce__(self) -> tuple[type, tuple[Tensor, int]]:
        # The index is sorted anew on loading, because each kind of device sorts in its own way.
        return type(self), (self._index, self._dim_size)

    def __repr__(self) -> str:
        return f"ScatterPlan(shape={tuple(self._index.shape)}, dim_size={self._dim_size})"


def by_index(index: Tensor | ScatterPlan[Tensor], dim: int | None, dim_size: int | None) -> Groups:
    if isinstance(index, ScatterPlan):
        size = index._dim_size if dim_size is None else dim_size
        return index._index, index._sorted, False, dim, size
    return index, None, False, dim, dim_size


def by_indptr(indptr: Tensor) -> Groups:
    return indptr, None, True, None, None


def named_reduction(op: str, reduce: str, choices: tuple[str, ...]) -> str:
    if not isinstance(reduce, str) or reduce not in choices:
        raise ValueError(
            f"{op}: reduce must be one of {', '.join(map(repr, choices))}, got {reduce!r}"
        )
    return "sum" if reduce == "add" else reduce


def reduce_groups(
    op: str,
    reduce: str,
    src: SameKind,
    groups: Groups,
    out: SameKind | None,
    deterministic: bool = True,
    unbiased: bool = True,
    eps: float = 0.0,
) -> SameKind:
    """Reduces each group. Errors name `op`, the function that the user called."""
    return _scatter_reduce(op, reduce, src, groups, out, deterministic, unbiased, eps)[0]


def select_in_groups(
    op: str, reduce: str, src: SameKind, groups: Groups, out: SameKind | None
) -> tuple[SameKind, SameKind]:
    """Each group's "min" or "max", and its position."""
    result, positions = _scatter_reduce(op, reduce, src, groups, out, True, True, 0.0)
    assert positions is not None
    return result, positions


def gather_groups(op: str, src: SameKind, groups: Groups, out: SameKind | None) -> SameKind:
    """Repeats each slice of `src` over its group, which is what a sum's backward pass does."""
    return _scatter_expand(op, "sum", src, groups, out, None, None, None, True)
