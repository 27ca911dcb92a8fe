"""The MX functions as PyTorch operators. An MXTensor crosses as its data, scale, format and k."""

from typing import Any

import torch

from tilewright import _core
from tilewright._adapter import dtype_name
from tilewright._mx import MXTensor, require_mx
from tilewright.torch._library import define, dispatched, into, tensor

_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_WEIGHTS = "Tensor b_data, Tensor b_scale, str b_format, SymInt b_k"


def float_dtype(op: str, argument: str, dtype: Any) -> torch.dtype:
    name = "float32" if dtype is None else dtype_name(dtype)
    if name not in _FLOATS:
        raise TypeError(f"{op}: {argument} must be float32, float16 or bfloat16, got {name}")
    return _FLOATS[name]


def parts(op: str, argument: str, t: Any) -> tuple[Any, ...]:
    require_mx(f"{op}: {argument}", t)
    data, scale = tensor(op, f"{argument}.data", t.data), tensor(op, f"{argument}.scale", t.scale)
    return data, scale, t.format, t.k


def _with_width(like: Any, width: Any, dtype: torch.dtype) -> Any:
    return like.new_empty((*like.shape[:-1], width), dtype=dtype)


def _fake_quantize(x: Any, format: str, scale_rounding: str) -> tuple[Any, Any]:
    k = x.shape[-1]
    data = _with_width(x, (k + 1) // 2 if format == "e2m1" else k, torch.uint8)
    return data, _with_width(x, (k + 31) // 32, torch.uint8)


_QUANTIZE = define(
    "mx_quantize(Tensor x, str format, str scale_rounding) -> (Tensor, Tensor)",
    lambda x, format, rounding: _core.mx_quantize(x, format, rounding, None, None)[:2],
    _fake_quantize,
)

_DEQUANTIZE = define(
    "mx_dequantize(Tensor data, Tensor scale, str format, SymInt k, ScalarType dtype) -> Tensor",
    lambda data, scale, format, k, dtype: _core.mx_dequantize((data, scale, format, k), dtype),
    lambda data, scale, format, k, dtype: _with_width(data, k, dtype),
)


def _run_gradients(grad: Any, *arguments: Any) -> list[Any]:
    *b, offsets, a_dtype, bias_dtype = arguments
    gradients = _core.mx_matmul_backward(grad, tuple(b), offsets, a_dtype, bias_dtype)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_gradients(grad: Any, *arguments: Any) -> list[Any]:
    b_data, _, _, k, _, a_dtype, bias_dtype = arguments
    wanted = [((*grad.shape[:-1], k), a_dtype), (b_data.shape[:-1], bias_dtype)]
    return [grad.new_empty(shape, dtype=dtype) for shape, dtype in wanted if dtype is not None]


# The gradients of a and of bias, or those of them that have a dtype.
_GRADIENTS = define(
    f"mx_matmul_backward(Tensor grad, {_WEIGHTS}, Tensor? offsets, ScalarType? a_dtype,"
    " ScalarType? bias_dtype) -> Tensor[]",
    _run_gradients,
    _fake_gradients,
)


def _run_matmul(*arguments: Any) -> Any:
    a, b, (offsets, *options) = arguments[:4], arguments[4:8], arguments[8:]
    bias, out_dtype, precision = options
    a_parts = None if a[1] is None else a
    if offsets is None:
        return _core.mx_matmul(a[0], a_parts, b, bias, out_dtype, precision, None)
    return _core.mx_grouped_matmul(a[0], a_parts, b, offsets, bias, out_dtype, precision, None)


def _fake_matmul(*arguments: Any) -> Any:
    a, _, _, _, b_data, *_, offsets, _, out_dtype, _ = arguments
    return _with_width(a, b_data.shape[0 if offsets is None else 1], out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, a_scale, _, _, b_data, b_scale, ctx.format, ctx.k, offsets, bias, _, _ = inputs
    ctx.save_for_backward(b_data, b_scale, offsets)
    ctx.dtypes = [t.dtype if t is not None and t.requires_grad else None for t in (a, bias)]
    packed = [b_data, b_scale] if a_scale is None else [a, a_scale, b_data, b_scale]
    ctx.packed_needs_gradient = any(t.requires_grad for t in packed)


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    *b, offsets = ctx.saved_tensors
    if ctx.packed_needs_gradient:
        op = "mx_matmul" if offsets is None else "mx_grouped_matmul"
        raise NotImplementedError(f"{op} has no derivative for the bytes of an MXTensor")
    gradients = iter(_GRADIENTS(grad, *b, ctx.format, ctx.k, offsets, *ctx.dtypes))
    a, bias = (None if dtype is None else next(gradients) for dtype in ctx.dtypes)
    return a, *[None] * 8, bias, None, None


# Without `a_scale`, `a` is plain floats. With `offsets`, the product is grouped.
_MATMUL = define(
    f"mx_matmul(Tensor a, Tensor? a_scale, str a_format, SymInt a_k, {_WEIGHTS}, Tensor? offsets,"
    " Tensor? bias, ScalarType out_dtype, str precision) -> Tensor",
    _run_matmul,
    _fake_matmul,
    _backward,
    _save,
)


@dispatched
def mx_length(data: Any, scale: Any, format: str, k: Any) -> Any:
    """The operators check the rest, when the parts have memory."""
    for argument, part in (("data", data), ("scale", scale)):
        dtype = tensor("MXTensor", argument, part).dtype
        if dtype.itemsize != 1:
            raise TypeError(f"MXTensor: {argument} must hold bytes, got {dtype_name(dtype)}")
    return data.shape[-1] * (2 if format == "e2m1" else 1) if k is None else k


@dispatched
def mx_quantize(x: Any, format: Any, *, scale_rounding: str = "floor") -> Any:
    x = tensor("mx_quantize", "x", x)
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("mx_quantize: x must not require a gradient; detach it")
    data, scale = _QUANTIZE(x, format, scale_rounding)
    return MXTensor(data, scale, format, k=x.shape[-1])


@dispatched
def mx_dequantize(t: Any, *, dtype: Any = None) -> Any:
    op = "mx_dequantize"
    return _DEQUANTIZE(*parts(op, "t", t), float_dtype(op, "dtype", dtype))


def _multiply(
    op: str, a: Any, b: Any, offsets: Any, bias: Any, out_dtype: Any, precision: str, out: Any
) -> Any:
    a_parts = parts(op, "a", a) if isinstance(a, MXTensor) else (tensor(op, "a", a), None, "", 0)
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
