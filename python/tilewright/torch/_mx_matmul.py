"""mx_matmul and mx_grouped_matmul as PyTorch operators."""

from typing import Annotated, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tilewright import _core, _types
from tilewright._formats import Format
from tilewright.torch._library import tensor, twin
from tilewright.torch._mx import MX, PARTS_HAVE_NO_DERIVATIVE, Parts, with_width
from tilewright.torch._operator import Gradients, Operator, gradient_dtype
from tilewright.torch._out import copy_into, refuse_overlap
from tilewright.torch._records import Length, Mark, Record, float_dtype

_GivenParts: TypeAlias = _types.Parts[_types.Tensor]


class Activations(NamedTuple):
    """The parts of an MXTensor, or plain floats as `data` without a `scale`."""

    data: Tensor
    scale: Tensor | None = None
    format: Format = "e4m3"
    k: Length = 0
    tensor_scale: Tensor | None = None

    def parts(self) -> Parts | None:
        if self.scale is None:
            return None
        return Parts(self.data, self.scale, self.format, self.k, self.tensor_scale)


class _Weights(Record):
    """What the backward pass reads. A gradient whose dtype is None is not computed."""

    b: MX
    offsets: Tensor | None
    a_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None

    def gradients(self, grad: Tensor) -> Gradients:
        a, bias = MxMatmulBackward(grad, self).call()
        return {"a_data": a, "bias": bias}


class MxMatmulBackward(Operator[tuple[Tensor | None, Tensor | None]], name="mx_matmul_backward"):
    grad: Tensor
    saved: _Weights

    def kernel(self) -> tuple[Tensor | None, Tensor | None]:
        saved = self.saved
        return _core.mx_matmul_backward(
            self.grad, saved.b, saved.offsets, saved.a_dtype, saved.bias_dtype
        )

    def fake(self) -> tuple[Tensor | None, Tensor | None]:
        saved, a, bias = self.saved, None, None
        if saved.a_dtype is not None:
            a = with_width(self.grad, saved.b.k, saved.a_dtype)
        if saved.bias_dtype is not None:
            bias = self.grad.new_empty(saved.b.data.shape[:-1], dtype=saved.bias_dtype)
        return a, bias


class MxMatmul(Operator[Tensor], name="mx_matmul"):
    a: Annotated[Activations, Mark.PREFIXED]
    b: MX
    bias: Tensor | None
    out_dtype: torch.dtype
    precision: str

    no_derivative = PARTS_HAVE_NO_DERIVATIVE
    backward = _Weights.gradients

    def kernel(self) -> Tensor:
        return _core.mx_matmul(
            self.a.data, self.a.parts(), self.b, self.bias, self.out_dtype, self.precision, None
        )

    def fake(self) -> Tensor:
        return with_width(self.a.data, self.b.data.shape[0], self.out_dtype)

    def save(self, result: Tensor) -> _Weights:
        a_dtype = gradient_dtype(self.a.data) if self.a.scale is None else None
        return _Weights(self.b, None, a_dtype, gradient_dtype(self.bias))


class MxGroupedMatmul(Operator[Tensor], name="mx_grouped_matmul"):
    product: MxMatmul
    offsets: Tensor

    no_derivative = PARTS_HAVE_NO_DERIVATIVE
    backward = _Weights.gradients

    def kernel(self) -> Tensor:
        p = self.product
        return _core.mx_grouped_matmul(
            p.a.data, p.a.parts(), p.b, self.offsets, p.bias, p.out_dtype, p.precision, None
        )

    def fake(self) -> Tensor:
        product = self.product
        return with_width(product.a.data, product.b.data.shape[1], product.out_dtype)

    def save(self, result: Tensor) -> _Weights:
        saved = self.product.save(result)
        saved.offsets = self.offsets
        return saved


def _activations(op: str, a: object, a_parts: _GivenParts | None) -> tuple[object, ...]:
    return Activations(tensor(op, "a", a)) if a_parts is None else a_parts


def _result_dtype(op: str, out_dtype: object, out: object) -> object:
    if out_dtype is None and isinstance(out, Tensor):
        return float_dtype(op, "out", out.dtype)
    return out_dtype


def _multiply(product: MxMatmul | MxGroupedMatmul, out: object) -> Tensor:
    if out is not None:
        inputs = product.labelled_tensors()
        if "a.scale" not in inputs:
            inputs = {"a": inputs.pop("a.data"), **inputs}
        refuse_overlap(product.name, out, inputs)
    return copy_into(product.name, out, product.call())


@twin
def mx_matmul(
    a: object,
    a_parts: _GivenParts | None,
    b_parts: _GivenParts,
    bias: object,
    out_dtype: object,
    precision: str,
    out: object,
) -> Tensor:
    op = "mx_matmul"
    a, out_dtype = _activations(op, a, a_parts), _result_dtype(op, out_dtype, out)
    return _multiply(MxMatmul.convert(op, a, b_parts, bias, out_dtype, precision), out)


@twin
def mx_grouped_matmul(
    a: object,
    a_parts: _GivenParts | None,
    b_parts: _GivenParts,
    offsets: object,
    bias: object,
    out_dtype: object,
    precision: str,
    out: object,
) -> Tensor:
    op = "mx_grouped_matmul"
    a, out_dtype = _activations(op, a, a_parts), _result_dtype(op, out_dtype, out)
    product = a, b_parts, bias, out_dtype, precision
    return _multiply(MxGroupedMatmul.convert(op, product, offsets), out)
