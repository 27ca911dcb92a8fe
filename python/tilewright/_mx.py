"""Block-scaled (MX) tensors: their wrapper, conversions to and from floats, and matrix products."""

from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, cast

import numpy as np

from tilewright import _core
from tilewright._adapter import is_torch_tensor, scalar_beside, to_torch
from tilewright._dispatch import routed
from tilewright._formats import Format as Format
from tilewright._types import Device, DType, HeldKind, Parts, SameKind, Tensor

if TYPE_CHECKING:
    import torch

Rounding: TypeAlias = Literal["floor", "ceil", "rceil", "even"]
Precision: TypeAlias = Literal["exact", "fast"]

_mx_check = routed(_core.mx_check, differentiable=False)
_mx_quantize = routed(_core.mx_quantize, differentiable=False)
_mx_dequantize = routed(_core.mx_dequantize, differentiable=False)
_mx_grouped_matmul = routed(_core.mx_grouped_matmul)
matmul_of_parts = routed(_core.mx_matmul)
"""What `mx_matmul` calls. A layer calls it too, since decoding feels every microsecond."""


class MXTensor(Generic[HeldKind]):
    """A [..., K] tensor in a block-scaled format. It wraps stored bytes and copies nothing.

        value[..., k] = element[..., k] * 2 ** (scale[..., k // 32] - 127)
        value[..., k] = element[..., k] * scale[..., k // 16] * tensor_scale[...]    for "nvfp4"

    Args:
        data: The elements: [..., K] bytes, or for "e2m1" and "nvfp4" [..., ceil(K / 2)], with even
            k in the low nibble. uint8, int8, or the framework's dtype for the format.
        scale: [..., ceil(K / 32) or more] bytes, where 255 means NaN. uint8, int8 or e8m0. For
            "nvfp4" they are [..., K / 16 or more] e4m3 numbers, and K is a multiple of 16.
        format: "e4m3" or "e5m2" (MXFP8), "e2m1" (MXFP4), or "nvfp4".
        k: K. It is needed only where an "e2m1" row has an odd length.
        tensor_scale: For "nvfp4" alone, which must have it. It multiplies: a number, or a float32
            tensor that broadcasts against the rows [..., N]. It gets no gradient.
    """

    __slots__ = ("_parts",)
    _parts: Parts[HeldKind]

    def __init__(
        self,
        data: HeldKind,
        scale: HeldKind,
        format: Format,
        *,
        k: int | None = None,
        tensor_scale: "Tensor | np.floating[Any] | float | None" = None,
    ) -> None:
        factor = None if tensor_scale is None else scalar_beside(tensor_scale, data)
        length = _mx_check((data, scale, format, k, factor))
        self._parts = (data, scale, format, length, cast("HeldKind | None", factor))

    @property
    def data(self) -> HeldKind:
        return self._parts[0]

    @property
    def scale(self) -> HeldKind:
        return self._parts[1]

    @property
    def format(self) -> Format:
        return self._parts[2]

    @property
    def k(self) -> int:
        return self._parts[3]

    @property
    def tensor_scale(self) -> HeldKind | None:
        """None, unless the format has one."""
        return self._parts[4]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the bytes stand for, [..., K]."""
        return (*self.data.shape[:-1], self.k)

    def to(self, device: Device) -> "MXTensor[torch.Tensor]":
        """The same bytes as PyTorch tensors on `device`, such as "cuda".

        Tensors that are there already are shared. NumPy arrays are always copied.
        """
        data, scale = to_torch(self.data, device), to_torch(self.scale, device)
        factor: Tensor | None = self.tensor_scale
        # `to_torch` moves raw bits, which would hide that a tensor scale requires a gradient.
        if factor is not None:
            factor = factor.to(device) if is_torch_tensor(factor) else to_torch(factor, device)
        return MXTensor(data, scale, self.format, k=self.k, tensor_scale=factor)

    def __repr__(self) -> str:
        return f"MXTensor(format={self.format!r}, shape={self.shape})"


def require_mx(argument: str, value: object) -> None:
    if not isinstance(value, MXTensor):
        raise TypeError(f"{argument} must be an MXTensor, got {type(value).__name__}")


def row_scales(t: MXTensor[SameKind]) -> SameKind | None:
    """The tensor scale, if there is one, as a view with a value for each row: [..., N]."""
    given, rows = t.tensor_scale, t.shape[:-1]
    if given is None:
        return None
    view = given.expand(rows) if is_torch_tensor(given) else np.broadcast_to(given, rows)
    return cast(SameKind, view)


def select_rows(t: MXTensor[SameKind], index: Any) -> MXTensor[SameKind]:
    """`t[index]`, for an index of the leading axes that leaves K alone."""
    factors = row_scales(t)
    data, scale = cast(SameKind, t.data[index]), cast(SameKind, t.scale[index])
    tensor_scale = None if factors is None else factors[index]
    return MXTensor(data, scale, t.format, k=t.k, tensor_scale=tensor_scale)


def mx_quantize(
    x: SameKind,
    format: Format,
    *,
    scale_rounding: Rounding = "floor",
) -> MXTensor[SameKind]:
    """Quantises each block of elements along the last axis to a shared scale.

    The OCP formats have blocks of 32, and scales that are powers of two:

        scale = floor(log2(max(abs(block)))) - emax + 127, plus 1 if `scale_rounding` says so
        element = x / 2 ** (scale - 127), rounded to nearest even and saturated

    emax is 8 for "e4m3", 15 for "e5m2" and 2 for "e2m1". A block of zeros gets scale 0, and one
    with a NaN or an Inf gets 255.

    "nvfp4" has blocks of 16, and K is a multiple of that. Each matrix gets a tensor scale of
    about its largest magnitude over 6 * 448, and each block the e4m3 scale that brings its own
    largest nearest to 6. The bytes are those that compressed-tensors makes.

    Args:
        x: The values, [..., K]. Rounding has no gradient, so they must not require one.
        format: "e4m3", "e5m2", "e2m1" or "nvfp4".
        scale_rounding: When to take the next larger scale. "floor": never, as in the OCP standard.
            "ceil": unless the largest magnitude is a power of two. "rceil": if it would saturate.
            "even": if it rounds up to a power of two. With "nvfp4", leave it at its default.

    Returns:
        An MXTensor whose `data` and `scale` are uint8. The `tensor_scale` of "nvfp4" has the shape
        x.shape[:-2] + (1,), or () for a vector.
    """
    result: MXTensor[SameKind] = MXTensor.__new__(MXTensor)  # The parts need no second check.
    result._parts = _mx_quantize(x, format, scale_rounding, None, None)
    return result


def mx_dequantize(t: MXTensor[SameKind], *, dtype: DType | None = None) -> SameKind:
    """The values that an MXTensor stands for.

        value[..., k] = element[..., k] * its block's scale, times the tensor scale if there is one

    Args:
        t: The tensor, [..., K].
        dtype: float32 (the default), float16 or bfloat16: a NumPy or PyTorch dtype, or its name.
    """
    require_mx("mx_dequantize: t", t)
    return _mx_dequantize(t._parts, dtype)


def mx_matmul(
    a: MXTensor[SameKind] | SameKind,
    b: MXTensor[Tensor],
    *,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
    precision: Precision = "exact",
    out: SameKind | None = None,
) -> SameKind:
    """Multiplies activations with MX weights, which stay packed.

        out[..., n] = sum over k of a[..., k] * b[n, k], plus bias[n]

    Args:
        a: [..., K]: an MXTensor, or plain floats, which are used as they are.
        b: The weights, an MXTensor of shape [N, K].
        bias: [N].
        out_dtype: float32, float16 or bfloat16. It defaults to that of `out`, or else float32.
        precision: "exact" computes as if both sides were dequantised to float32. With 4-bit
            weights, "fast" may move each activation by 1/254 of the largest in its block, and
            never changes a weight. In relative norm, that is within 1e-2 on Gaussian data, and
            within 5e-2 on every layer of GPT-2 and SmolLM2-135M. With either, a row's last places
            can depend on how many rows there are.
        out: Where to write the result.

    Returns:
        The product, [..., N]. Its gradient reaches `bias`, and `a` if that is plain floats.
    """
    require_mx("mx_matmul: b", b)
    a_parts = a._parts if isinstance(a, MXTensor) else None
    return matmul_of_parts(a, a_parts, b._parts, bias, out_dtype, precision, out)


def mx_grouped_matmul(
    a: MXTensor[SameKind] | SameKind,
    b: MXTensor[Tensor],
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
    precision: Precision = "exact",
    out: SameKind | None = None,
) -> SameKind:
    """`mx_matmul` with a matrix for each group of rows, such as the experts of a layer.

        out[m, n] = sum over k of a[m, k] * b[e, n, k], plus bias[e, n]
            for offsets[e] <= m < offsets[e + 1]

    The weights of a group without rows are not read. Rows that are in no group become zero.

    Args:
        a: [M, K], sorted by group: an MXTensor, or plain floats.
        b: The weights, an MXTensor of shape [E, N, K].
        offsets: [E + 1], int32 or int64, on the device of `a`. They never fall, and lie in [0, M].
            Anything else is an IndexError, which on a GPU comes later, as a scatter's does.
        bias: [E, N].
        out_dtype: float32, float16 or bfloat16. It defaults to that of `out`, or else float32.
        precision: As for `mx_matmul`.
        out: Where to write the result.

    Returns:
        The product, [M, N]. Its gradient reaches `bias`, and `a` if that is plain floats.
    """
    require_mx("mx_grouped_matmul: b", b)
    a_parts = a._parts if isinstance(a, MXTensor) else None
    return _mx_grouped_matmul(a, a_parts, b._parts, offsets, bias, out_dtype, precision, out)
