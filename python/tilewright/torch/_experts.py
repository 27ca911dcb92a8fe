"""The mixture-of-experts block as a PyTorch operator."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright import _core
from tilewright.torch._mx import MX
from tilewright.torch._operator import Gradients, Operator, dense_like, gradient_dtype, with_twin
from tilewright.torch._records import Length, Record


class Block(NamedTuple):
    """The inputs that the forward and the backward pass share."""

    x: Tensor
    index: Tensor  # type: ignore[assignment]  # It hides the method `tuple.index`.
    weight: Tensor
    gate: MX
    up: MX
    down: MX
    gate_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None
    alpha: float
    limit: float
    up_offset: float
    first_expert: Length
    total_experts: Length | None


class _Saved(Record):
    """What the backward pass reads. A gradient whose dtype is None is not computed."""

    block: Block
    x_dtype: torch.dtype | None
    weight_dtype: torch.dtype | None


@with_twin
class MxExperts(Operator[Tensor], name="mx_experts"):
    block: Block
    out_dtype: torch.dtype
    precision: str

    no_derivative = (
        "mx_experts has no derivative for the experts' matrices and biases, "
        "or for a matrix's tensor_scale; freeze them"
    )

    def kernel(self) -> Tensor:
        return _core.mx_experts(self.block, self.out_dtype, self.precision)

    def fake(self) -> Tensor:
        return dense_like(self.block.x, self.out_dtype)

    def save(self, result: Tensor) -> _Saved:
        return _Saved(self.block, gradient_dtype(self.block.x), gradient_dtype(self.block.weight))

    @staticmethod
    def backward(saved: _Saved, grad: Tensor) -> Gradients:
        x, weight = MxExpertsBackward(grad, saved).call()
        return {"x": x, "weight": weight}


class MxExpertsBackward(Operator[tuple[Tensor | None, Tensor | None]], name="mx_experts_backward"):
    grad: Tensor
    saved: _Saved

    def kernel(self) -> tuple[Tensor | None, Tensor | None]:
        saved = self.saved
        return _core.mx_experts_backward(self.grad, saved.block, saved.x_dtype, saved.weight_dtype)

    def fake(self) -> tuple[Tensor | None, Tensor | None]:
        block, x_dtype, weight_dtype = self.saved.block, self.saved.x_dtype, self.saved.weight_dtype
        x = None if x_dtype is None else dense_like(block.x, x_dtype)
        weight = None if weight_dtype is None else dense_like(block.weight, weight_dtype)
        return x, weight
