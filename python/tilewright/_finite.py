from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tilewright import _core
from tilewright._adapter import is_tensor
from tilewright._dispatch import with_torch_operator
from tilewright._types import SameKind, Tensor


class GradientReport(NamedTuple):
    """What `gradient_report` found, as tensors of the kind that it was given."""

    norm: Any
    """Float64 of shape []."""
    nan_count: Any
    """Int64, one for each tensor."""
    inf_count: Any
    """Int64, one for each tensor."""


def _as_tuple(op: str, tensors: Any) -> tuple[Any, ...]:
    """An iterator is spent here, since a call that needs PyTorch's dispatcher starts twice."""
    if type(tensors) not in (list, tuple):
        if is_tensor(tensors):
            return (tensors,)
        if isinstance(tensors, Mapping) or not isinstance(tensors, Iterable):
            kind = type(tensors).__name__
            raise TypeError(f"{op}: tensors must be a list of tensors, got {kind}")
    return tuple(tensors)


@with_torch_operator
def _non_finite_check(tensors: tuple[SameKind, ...]) -> SameKind:
    return _core.non_finite_check(tensors)


@with_torch_operator
def _gradient_report(tensors: tuple[Tensor, ...]) -> GradientReport:
    return GradientReport(*_core.gradient_report(tensors, 2.0))


def non_finite_check(tensors: Iterable[SameKind]) -> SameKind:
    """Whether any element of any tensor is NaN or infinite.

        flag = any(not isfinite(t).all() for t in tensors)

    Args:
        tensors: Any number of tensors, of any shapes. They may mix float64, float32, float16 and
            bfloat16, and may require gradients. A lone tensor counts as a list of one.

    Returns:
        The flag as float32 of shape [1]: 1.0 or 0.0.
    """
    flag: SameKind = _non_finite_check(_as_tuple("non_finite_check", tensors))
    return flag


def gradient_report(tensors: Iterable[Tensor]) -> GradientReport:
    """The norm of a list, and how many NaNs and infinities each tensor holds, in one pass.

        norm = sqrt(sum((t * t).sum() for t in tensors))

    No intermediate value overflows or underflows. The norm is NaN if an element is, and otherwise
    infinite if an element is.

    Args:
        tensors: As for `non_finite_check`. With DTensors, every rank of their meshes must call.

    Returns:
        `.norm`, float64 of shape []; `.nan_count` and `.inf_count`, int64 with one entry for each
        tensor. None of them has a gradient.
    """
    return _gradient_report(_as_tuple("gradient_report", tensors))
