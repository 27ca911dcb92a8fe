"""Finding NaNs and infinities in a list of tensors, and the list's norm."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

from tilewright import _core
from tilewright._adapter import is_tensor
from tilewright._dispatch import routed
from tilewright._types import SameKind, Tensor

_non_finite_check = routed(_core.non_finite_check, differentiable=False)
_gradient_report = routed(_core.gradient_report, differentiable=False)


class GradientReport(NamedTuple):
    """What `gradient_report` found, as tensors of the kind that it was given."""

    # Before Python 3.11 a named tuple cannot be generic, and a union would burden every caller.
    norm: Any
    """Float64 of shape []."""
    nan_count: Any
    """Int64, one for each tensor."""
    inf_count: Any
    """Int64, one for each tensor."""


def _as_tuple(op: str, tensors: Iterable[SameKind]) -> tuple[SameKind, ...]:
    """A tuple can be read twice, as a call that falls back on PyTorch's dispatcher needs."""
    if type(tensors) not in (list, tuple):
        if is_tensor(tensors):
            return (cast(SameKind, tensors),)
        if isinstance(tensors, Mapping) or not isinstance(tensors, Iterable):
            kind = type(tensors).__name__
            raise TypeError(f"{op}: tensors must be a list of tensors, got {kind}")
    return tuple(tensors)


def non_finite_check(tensors: Iterable[SameKind]) -> SameKind:
    """Whether any element of any tensor is NaN or infinite.

        flag = any(not isfinite(t).all() for t in tensors)

    Args:
        tensors: Any number of tensors, of any shapes. They may mix float64, float32, float16 and
            bfloat16, and may require gradients. A lone tensor counts as a list of one.

    Returns:
        The flag as float32 of shape [1]: 1.0 or 0.0.
    """
    return _non_finite_check(_as_tuple("non_finite_check", tensors))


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
    return GradientReport(*_gradient_report(_as_tuple("gradient_report", tensors), 2.0))
