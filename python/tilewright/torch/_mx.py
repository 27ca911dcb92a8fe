"""The MX functions as PyTorch operators. An MXTensor crosses as five arguments, its `Parts`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from tilewright import _core
from tilewright._adapter import dtype_name
from tilewright._formats import FormatDescription, describe
from tilewright._mx import MXTensor, require_mx
from tilewright.torch._library import define, dispatched, gradients_by_name, into, tensor

_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Parts(NamedTuple):
    """An MXTensor as the extension takes it. Plain activations are `data` without a `scale`."""

    data: torch.Tensor
    scale: torch.Tensor | None
    format: str
    k: int
    tensor_scale: torch.Tensor | None


def parts_schema(name: str) -> str:
    return (
        f"Tensor {name}_data, Tensor? {name}_scale, str {name}_format, SymInt {name}_k, "
        f"Tensor? {name}_tensor_scale"
    )


def take_parts(arguments: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Gathers the first arguments of an operator into `count` Parts, and keeps the rest."""
    size = len(Parts._fields)
    gathered = [Parts(*arguments[at : at + size]) for at in range(0, count * size, size)]
    return *gathered, *arguments[count * size :]


def any_requires_grad(values: Iterable[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _refuse_gradient_of_parts(op: str) -> NoReturn:
    raise NotImplementedError(
        f"{op} has no derivative for the bytes of an MXTensor, or for its tensor_scale; detach them"
    )


def float_dtype(op: str, argument: str, dtype: Any) -> torch.dtype:
    name = "float32" if dtype is None else dtype_name(dtype)
    if name not in _FLOATS:
        raise TypeError(f"{op}: {argument} must be float32, float16 or bfloat16, got {name}")
    return _FLOATS[name]


def parts(op: str, argument: str, t: Any) -> tuple[Any, ...]:
    require_mx(f"{op}: {argument}", t)
    data, scale = tensor(op, f"{argument}.data", t.data), tensor(op, f"{argument}.scale", t.scale)
    tensor_scale = t.tensor_scale
    if tensor_scale is not None:
        tensor_scale = tensor(op, f"{argument}.tensor_scale", tensor_scale)
    return data, scale, t.format, t.k, tensor_scale


def _with_width(like: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    return like.new_empty((*like.shape[:-1], width), dtype=dtype)


def _run_quantize(x: torch.Tensor, format: str, scale_rounding: str) -> list[torch.Tensor]:
    data, scale, _, _, tensor_scale = _core.mx_quantize(x, format, scale_rounding, None, None)
    return [data, scale] if tensor_scale is None else [data, scale, tensor_scale]


def _fake_quantize(x: torch.Tensor, format: str, scale_rounding: str) -> list[torch.Tensor]:
    description, k = describe(format), x.shape[-1]
    widths = description.data_bytes(k), description.block_count(k)
    results = [_with_width(x, width, torch.uint8) for width in widths]
    if description.has_tensor_scale:
        results.append(x.new_empty((*x.shape[:-2], 1) if x.ndim > 1 else (), dtype=torch.float32))
    return results


# The data, the block scales, and the tensor scale if the format has one.
_QUANTIZE = define(
    "mx_quantize(Tensor x, str format, str scale_rounding) -> Tensor[]",
    _run_quantize,
    _fake_quantize,
)


def _fake_dequantize(*arguments: Any) -> torch.Tensor:
    t, dtype = take_parts(arguments, 1)
    return _with_width(t.data, t.k, dtype)


_DEQUANTIZE = define(
    f"mx_dequantize({parts_schema('t')}, ScalarType dtype) -> Tensor",
    lambda *arguments: _core.mx_dequantize(*take_parts(arguments, 1)),
    _fake_dequantize,
    lambda ctx, grad: _refuse_gradient_of_parts("mx_dequantize"),
)


def _run_gradients(grad: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    gradients = _core.mx_matmul_backward(grad, *take_parts(arguments, 1))
    return [gradient for gradient in gradients if gradient is not None]


def _fake_gradients(grad: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    b, _, a_dtype, bias_dtype = take_parts(arguments, 1)
    wanted = [((*grad.shape[:-1], b.k), a_dtype), (b.data.shape[:-1], bias_dtype)]
    return [grad.new_empty(shape, dtype=dtype) for shape, dtype in wanted if dtype is not None]


# The gradients of a and of bias, or those of them that have a dtype.
_GRADIENTS = define(
    f"mx_matmul_backward(Tensor grad, {parts_schema('b')}, Tensor? offsets, ScalarType? a_dtype,"
    " ScalarType? bias_dtype) -> Tensor[]",
    _run_gradients,
    _fake_gradients,
)


def _run_matmul(*arguments: Any) -> Any:
    a, b, offsets, bias, out_dtype, precision = take_parts(arguments, 2)
    a_parts = None if a.scale is None else a
    if offsets is None:
        return _core.mx_matmul(a.data, a_parts, b, bias, out_dtype, precision, None)
    return _core.mx_grouped_matmul(a.data, a_parts, b, offsets, bias, out_dtype, precision, None)


def _fake_matmul(*arguments: Any) -> torch.Tensor:
    a, b, offsets, _, out_dtype, _ = take_parts(arguments, 2)
    return _with_width(a.data, b.data.shape[0 if offsets is None else 1], out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, offsets, bias, _, _ = take_parts(inputs, 2)
    ctx.save_for_backward(b.data, b.scale, b.tensor_scale, offsets)
    ctx.format, ctx.k = b.format, b.k
    ctx.dtypes = [t.dtype if t is not None and t.requires_grad else None for t in (a.data, bias)]
    ctx.parts_need_gradient = any_requires_grad(b if a.scale is None else (*a, *b))


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    data, scale, tensor_scale, offsets = ctx.saved_tensors
    if ctx.parts_need_gradient:
        _refuse_gradient_of_parts("mx_matmul" if offsets is None else "mx_grouped_matmul")
    b = Parts(data, scale, ctx.format, ctx.k, tensor_scale)
    gradients = iter(_GRADIENTS(grad, *b, offsets, *ctx.dtypes))
    a, bias = (None if dtype is None else next(gradients) for dtype in ctx.dtypes)
    return gradients_by_name(_MATMUL, a_data=a, bias=bias)


# With `offsets`, the product is grouped.
_MATMUL = define(
    f"mx_matmul({parts_schema('a')}, {parts_schema('b')}, Tensor? offsets, Tensor? bias,"
    " ScalarType out_dtype, str precision) -> Tensor",
    _run_matmul,
    _fake_matmul,
    _backward,
    _save,
)


def _allows_length(format: FormatDescription, k: int) -> bool:
    return format.allows_partial_block or k % format.block == 0


def _check_tensor_scale(format: FormatDescription, data: torch.Tensor, tensor_scale: Any) -> None:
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


@dispatched
def mx_length(data: Any, scale: Any, format: str, k: int | None, tensor_scale: Any) -> int:
    """The operators check the rest, when the parts have memory."""
    for argument, part in (("data", data), ("scale", scale)):
        dtype = tensor("MXTensor", argument, part).dtype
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


@dispatched
def mx_quantize(x: Any, format: Any, *, scale_rounding: str = "floor") -> Any:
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
    data, scale, *rest = _QUANTIZE(x, format, scale_rounding)
    tensor_scale = rest[0] if description.has_tensor_scale else None
    return MXTensor(data, scale, format, k=x.shape[-1], tensor_scale=tensor_scale)


@dispatched
def mx_dequantize(t: Any, *, dtype: Any = None) -> Any:
    op = "mx_dequantize"
    return _DEQUANTIZE(*parts(op, "t", t), float_dtype(op, "dtype", dtype))


def _multiply(
    op: str, a: Any, b: Any, offsets: Any, bias: Any, out_dtype: Any, precision: str, out: Any
) -> Any:
    is_packed = isinstance(a, MXTensor)
    a_parts = parts(op, "a", a) if is_packed else Parts(tensor(op, "a", a), None, "", 0, None)
    bias = None if bias is None else tensor(op, "bias", bias)
    if out_dtype is None and isinstance(out, torch.Tensor):
        dtype = float_dtype(op, "out", out.dtype)
    else:
        dtype = float_dtype(op, "out_dtype", out_dtype)
    return into(op, out, _MATMUL(*a_parts, *parts(op, "b", b), offsets, bias, dtype, precision))


@dispatched
def mx_matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    precision: str = "exact",
    out: Any = None,
) -> Any:
    return _multiply("mx_matmul", a, b, None, bias, out_dtype, precision, out)


@dispatched
def mx_grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    precision: str = "exact",
    out: Any = None,
) -> Any:
    op = "mx_grouped_matmul"
    return _multiply(op, a, b, tensor(op, "offsets", offsets), bias, out_dtype, precision, out)
