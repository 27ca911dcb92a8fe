"""softmax_grad_front and softmax_grad as PyTorch operators."""

import torch
from torch import Tensor

from tilewright import _core
from tilewright.torch._operator import Gradients, Operator, dense_like, with_twin
from tilewright.torch._records import Widest


@with_twin
class SoftmaxGradFront(Operator[Tensor], name="softmax_grad_front"):
    dy: Widest
    y: Widest
    dim: int

    def kernel(self) -> Tensor:
        return _core.softmax_grad_front(self.dy, self.y, self.dim, None)

    def fake(self) -> Tensor:
        shape = [size for axis, size in enumerate(self.dy.shape) if axis != self.dim % self.dy.ndim]
        return self.dy.new_empty(shape, dtype=torch.float32)

    def backward(self, grad: Tensor) -> Gradients:
        dy, y = SoftmaxGradFrontBackward(grad, self).call()
        return {"dy": dy, "y": y}


class SoftmaxGradFrontBackward(Operator[tuple[Tensor, Tensor]], name="softmax_grad_front_backward"):
    grad: Tensor
    inputs: SoftmaxGradFront

    def kernel(self) -> tuple[Tensor, Tensor]:
        inputs = self.inputs
        return _core.softmax_grad_front_backward(self.grad, inputs.dy, inputs.y, inputs.dim)

    def fake(self) -> tuple[Tensor, Tensor]:
        return dense_like(self.inputs.dy), dense_like(self.inputs.dy)


@with_twin
class SoftmaxGrad(Operator[Tensor], name="softmax_grad"):
    dy: Widest
    y: Widest
    dim: int

    in_place = "dy"

    def kernel(self) -> Tensor:
        return _core.softmax_grad(self.dy, self.y, self.dim, None)

    def fake(self) -> Tensor:
        return dense_like(self.dy)

    def backward(self, grad: Tensor) -> Gradients:
        dy, y = SoftmaxGradBackward(grad, self).call()
        return {"dy": dy, "y": y}


class SoftmaxGradBackward(Operator[tuple[Tensor, Tensor]], name="softmax_grad_backward"):
    grad: Tensor
    inputs: SoftmaxGrad

    def kernel(self) -> tuple[Tensor, Tensor]:
        inputs = self.inputs
        return _core.softmax_grad_backward(self.grad, inputs.dy, inputs.y, inputs.dim)

    def fake(self) -> tuple[Tensor, Tensor]:
        return dense_like(self.inputs.dy), dense_like(self.inputs.dy)
