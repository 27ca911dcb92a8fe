"""The finite family as PyTorch operators. Their results have no gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright import _core
from tilewright._finite import GradientReport
from tilewright.torch import _shards
from tilewright.torch._library import define, dispatched, tensor


def _fake_report(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    nans, infs = (tensors[0].new_empty(len(tensors), dtype=torch.int64) for _ in range(2))
    return tensors[0].new_empty((), dtype=torch.float64), nans, infs


_CHECK = define(
    "non_finite_check(Tensor[] tensors) -> Tensor",
    lambda tensors: _core.non_finite_check(tuple(tensors)),
    lambda tensors: tensors[0].new_empty(1, dtype=torch.float32),
)
_REPORT = define(
    "gradient_report(Tensor[] tensors) -> (Tensor, Tensor, Tensor)",
    lambda tensors: _core.gradient_report(tuple(tensors), 2.0),
    _fake_report,
)


def _detached(op: str, tensors: tuple[Any, ...]) -> list[torch.Tensor]:
    return [tensor(op, f"tensors[{i}]", value).detach() for i, value in enumerate(tensors)]


@dispatched
def _non_finite_check(tensors: tuple[Any, ...]) -> Any:
    values = _detached("non_finite_check", tensors)
    if any(map(_shards.is_dtensor, values)):
        return _shards.flag_of(_shards.report(values)).reshape(1)
    return _CHECK(values) if values else torch.zeros(1, dtype=torch.float32)


@dispatched
def _gradient_report(tensors: tuple[Any, ...]) -> GradientReport:
    values = _detached("gradient_report", tensors)
    if not values or any(map(_shards.is_dtensor, values)):
        return _shards.report(values)
    return GradientReport(*_REPORT(values))
