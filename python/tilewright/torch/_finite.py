"""non_finite_check and gradient_report as PyTorch operators. Their results have no gradients."""

import torch
from torch import Tensor

from tilewright import _core
from tilewright.torch import _shards
from tilewright.torch._library import tensor, twin
from tilewright.torch._operator import Operator


class NonFiniteCheck(Operator[Tensor], name="non_finite_check"):
    tensors: list[Tensor]

    def kernel(self) -> Tensor:
        return _core.non_finite_check(tuple(self.tensors))

    def fake(self) -> Tensor:
        return self.tensors[0].new_empty(1, dtype=torch.float32)


class Report(Operator[tuple[Tensor, Tensor, Tensor]], name="gradient_report"):
    tensors: list[Tensor]
    norm_type: float

    def kernel(self) -> tuple[Tensor, Tensor, Tensor]:
        return _core.gradient_report(tuple(self.tensors), self.norm_type)

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        first, count = self.tensors[0], len(self.tensors)
        nans, infs = (first.new_empty(count, dtype=torch.int64) for _ in range(2))
        return first.new_empty((), dtype=torch.float64), nans, infs


def _detached(op: str, tensors: tuple[object, ...]) -> list[Tensor]:
    return [tensor(op, f"tensors[{i}]", value).detach() for i, value in enumerate(tensors)]


@twin
def non_finite_check(tensors: tuple[object, ...]) -> Tensor:
    values = _detached("non_finite_check", tensors)
    if any(map(_shards.is_dtensor, values)):
        return _shards.flag_of(_shards.report(values, 2.0)).reshape(1)
    return NonFiniteCheck(values).call() if values else torch.zeros(1, dtype=torch.float32)


@twin
def gradient_report(tensors: tuple[object, ...], norm_type: float) -> tuple[Tensor, Tensor, Tensor]:
    values = _detached("gradient_report", tensors)
    if not values or any(map(_shards.is_dtensor, values)):
        return _shards.report(values, norm_type)
    return Report(values, norm_type).call()
