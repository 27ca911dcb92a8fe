"""An MXTensor's parts as the arguments of PyTorch operators, and the operators that convert it."""

from typing import Annotated, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tilewright import _core, _types
from tilewright._adapter import dtype_name
from tilewright._formats import Format, FormatDescription, describe
from tilewright.torch._library import tensor, twin
from tilewright.torch._operator import Operator, with_twin
from tilewright.torch._records import Length, Mark

PARTS_HAVE_NO_DERIVATIVE = (
    "{name} has no derivative for the bytes of an MXTensor, or for its tensor_scale; detach them"
)


class Parts(NamedTuple):
    data: Tensor
    scale: Tensor
    format: Format
    k: Length
    tensor_scale: Tensor | None


# A field `b: MX` becomes the arguments b_data, b_scale and so on.
MX: TypeAlias = Annotated[Parts, Mark.PREFIXED]


def with_width(like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """An empty tensor with the shape of `like`, but for its last axis."""
    return like.new_empty((*like.shape[:-1], width), dtype=dtype)


class MxQuantize(Operator[tuple[Tensor, Tensor, Tensor | None]], name="mx_quantize"):
    x: Tensor
    format: Format
    scale_rounding: str

    def kernel(self) -> tuple[Tensor, Tensor, Tensor | None]:
        parts = Parts(*_core.mx_quantize(self.x, self.format, self.scale_rounding, None, None))
        return parts.data, parts.scale, parts.tensor_scale

    def fake(self) -> tuple[Tensor, Tensor, Tensor | None]:
        x, format = self.x, describe(self.format)
        data = with_width(x, format.data_bytes(x.shape[-1]), torch.uint8)
        scale = with_width(x, format.block_count(x.shape[-1]), torch.uint8)
        if not format.has_tensor_scale:
            return data, scale, None
        one_for_each_matrix = (*x.shape[:-2], 1) if x.ndim > 1 else ()
        return data, scale, x.new_empty(one_for_each_matrix, dtype=torch.float32)


@with_twin
class MxDequantize(Operator[Tensor], name="mx_dequantize"):
    t: MX
    dtype: torch.dtype

    no_derivative = PARTS_HAVE_NO_DERIVATIVE

    def kernel(self) -> Tensor:
        return _core.mx_dequantize(self.t, self.dtype)

    def fake(self) -> Tensor:
        return with_width(self.t.data, self.t.k, self.dtype)


def _allows_length(format: FormatDescription, k: int) -> bool:
    return format.allows_partial_block or k % format.block == 0


def _check_tensor_scale(format: FormatDescription, data: Tensor, tensor_scale: object) -> None:
    argument = "MXTensor: tensor_scale"
    if tensor_scale is None:
        if format.has_tensor_scale:
            raise ValueError(f"{argument} must be given for {format.name}")
        return
    if not format.has_tensor_scale:
        raise ValueError(f"{argument} must not be given for {format.name}, which has none")
    given = tensor("MXTensor", "tensor_scale", tensor_scale)
    if given.dtype != torch.float32:
        raise TypeError(f"{argument} must have dtype float32, got {dtype_name(given.dtype)}")
    rows = data.shape[:-1]
    axes = zip(reversed(given.shape), reversed(rows), strict=False)
    if given.ndim > len(rows) or any(own != 1 and own != wanted for own, wanted in axes):
        raise ValueError(
            f"{argument} must broadcast to {list(rows)}, the rows of data {list(data.shape)}, "
            f"got {list(given.shape)}"
        )


@twin
def mx_check(parts: _types.UncheckedParts) -> int:
    """Checks what it can of parts without memory. An operator checks the rest when it runs."""
    given_data, given_scale, format, k, tensor_scale = parts
    data, scale = tensor("MXTensor", "data", given_data), tensor("MXTensor", "scale", given_scale)
    for argument, dtype in (("data", data.dtype), ("scale", scale.dtype)):
        if dtype.itemsize != 1:
            raise TypeError(f"MXTensor: {argument} must hold bytes, got {dtype_name(dtype)}")
    description = describe(format)
    length = description.elements_in(data.shape[-1]) if k is None else k
    if not _allows_length(description, length):
        raise ValueError(
            f"MXTensor: k must be a multiple of {description.block} for {format}, got {length}"
        )
    _check_tensor_scale(description, data, tensor_scale)
    return length


@twin
def mx_quantize(
    x: object, format: Format, scale_rounding: str, data_out: None, scale_out: None
) -> _types.Parts[Tensor]:
    op = "mx_quantize"
    x = tensor(op, "x", x)
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op}: x must not require a gradient; detach it")
    description = describe(format, op)
    if not _allows_length(description, x.shape[-1]):
        raise ValueError(
            f"{op}: the last axis of x must be a multiple of {description.block} for {format}, "
            f"got shape {list(x.shape)}"
        )
    data, scale, tensor_scale = MxQuantize(x, format, scale_rounding).call()
    return data, scale, format, x.shape[-1], tensor_scale
