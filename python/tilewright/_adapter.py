"""Converts between NumPy arrays and PyTorch tensors, and makes unusual ones fit for the extension.

The extension reads ordinary arrays and tensors by itself, and calls `adapt` for anything else.
PyTorch is optional, so a function here imports it only once it has been given one of its tensors.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, cast

import ml_dtypes
import numpy as np

from tilewright._types import Array, Device, Tensor

if TYPE_CHECKING:
    import torch
    from torch.autograd.forward_ad import UnpackedDualTensor
    from typing_extensions import TypeIs

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NATIVE = ["float16", "float32", "float64", "complex64", "complex128", "bool", *_INTEGERS]
_EXTENDED = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NATIVE},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED},
}
_NAMES = {*NUMPY_DTYPES, "float4_e2m1fn_x2"}
_NUMPY_TYPES = (np.ndarray, np.generic)  # torch.compile can trace a tuple but not a union.


class NeedsDispatcher(ValueError):
    """The extension cannot serve this call by itself. Nothing has been written."""


def is_torch_tensor(value: object) -> "TypeIs[torch.Tensor]":
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_tensor(value: object) -> "TypeGuard[Tensor | np.generic]":
    return isinstance(value, _NUMPY_TYPES) or is_torch_tensor(value)


def is_autocast(value: object) -> "TypeGuard[torch.Tensor]":
    """Whether this is a PyTorch tensor on a device for which autocast is on."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return value.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(value.device.type)


def dtype_name(dtype: object) -> str:
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        return dtype.__name__
    return str(dtype).removeprefix("torch.")


def empty(op: str, like: "torch.Tensor | None", shape: list[int], dtype: str) -> Tensor:
    """A new result for the operator `op`: a tensor on the device of `like`, or else an array."""
    try:
        if like is None:
            return np.empty(shape, NUMPY_DTYPES[dtype])
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
    except (MemoryError, RuntimeError) as error:
        on_gpu = like is not None and like.is_cuda
        if on_gpu and not isinstance(error, sys.modules["torch"].OutOfMemoryError):
            raise  # The GPU has failed in some other way.
        raise MemoryError(f"{op}: no memory for a {dtype} result of shape {shape}") from error


def _bits(tensor: "torch.Tensor") -> "torch.Tensor":
    """A view as integers, because NumPy and some of PyTorch's copies lack the narrow floats."""
    return tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}"))


def to_torch(value: "Tensor | np.generic", device: Device) -> "torch.Tensor":
    """The same bits as a PyTorch tensor on `device`."""
    import torch

    if isinstance(value, torch.Tensor):
        return _bits(value).to(device).view(value.dtype)
    array = np.array(value, order="C")  # PyTorch has no read-only tensors or negative strides.
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.to(device).view(getattr(torch, array.dtype.name))


def _is_numpy_number(value: object) -> bool:
    if not isinstance(value, _NUMPY_TYPES) or value.ndim > 0:
        return False
    # torch.compile sees a NumPy scalar as a 0-d array, and cannot ask for its dtype.
    torch = sys.modules.get("torch")
    return (torch is not None and torch.compiler.is_compiling()) or np.isrealobj(value)


def scalar_beside(value: "Tensor | np.floating[Any] | float", neighbour: Tensor) -> Tensor:
    """A lone number as a 0-d tensor where `neighbour` is. Anything else is returned as it came.

    A Python or NumPy number becomes float32. A PyTorch tensor keeps its dtype and its gradient.
    """
    if is_torch_tensor(value):
        is_movable = value.ndim == 0 and value.is_cpu
        return value.to(neighbour.device) if is_movable and is_torch_tensor(neighbour) else value
    if not _is_numpy_number(value) and not isinstance(value, int | float):
        return cast("Array", value)
    if not is_torch_tensor(neighbour):
        return np.asarray(value, np.float32)
    import torch

    if isinstance(value, _NUMPY_TYPES):
        return torch.asarray(np.asarray(value, np.float32), device=neighbour.device, copy=True)
    return neighbour.new_full((), value, dtype=torch.float32)


def to_numpy(value: Tensor) -> Array:
    """A view of host memory, or a copy of a GPU's."""
    if isinstance(value, np.ndarray):
        return value
    array: Array = _bits(value).cpu().numpy()
    return array.view(NUMPY_DTYPES[dtype_name(value.dtype)])


def adapt(
    argument: str, value: object, writable: bool, differentiable: bool, max_rank: int
) -> Tensor:
    """Returns a plain array or tensor with the values of `value`, or raises with the reason."""
    if not is_tensor(value):
        kind = "None" if value is None else type(value).__name__
        raise TypeError(f"{argument} must be a NumPy array or a PyTorch tensor, got {kind}")
    if value.ndim > max_rank:
        raise ValueError(f"{argument} must have at most {max_rank} axes, got {value.ndim}")
    dtype = dtype_name(value.dtype) if is_torch_tensor(value) else value.dtype.name
    if dtype == "float4_e2m1fn":
        raise TypeError(
            f"{argument} must hold two e2m1 values in each byte, got {dtype}, which holds one; "
            "pack them into uint8, with even positions in the low nibble"
        )
    if dtype not in _NAMES:
        raise TypeError(f"{argument} must have a standard float or integer dtype, got {dtype}")
    if is_torch_tensor(value):
        return _adapt_tensor(argument, value, writable, differentiable)
    return _adapt_array(argument, value, writable)


def _adapt_array(argument: str, value: Array | np.generic, writable: bool) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{argument} must have no mask, got a MaskedArray; pass its .filled()")
    array: Array = np.asarray(value)
    if writable and (isinstance(value, np.generic) or not array.flags.writeable):
        raise ValueError(f"{argument} must be writable, got a read-only array")
    steps = (stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1)
    if array.dtype.isnative and all(step % array.itemsize == 0 for step in steps):
        return array
    if writable:
        raise ValueError(
            f"{argument} must have native byte order and strides of whole elements, "
            f"got {array.dtype.str} with strides of {array.strides} bytes"
        )
    return array.astype(NUMPY_DTYPES[array.dtype.name], order="C")


def refuse_tangent(argument: str, tensor: "torch.Tensor") -> None:
    import torch

    unpack_dual: Callable[[torch.Tensor], UnpackedDualTensor] = (
        torch.autograd.forward_ad.unpack_dual
    )
    if unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{argument} must have no tangent, since there is no forward mode")


def _adapt_tensor(
    argument: str, tensor: "torch.Tensor", writable: bool, differentiable: bool
) -> "torch.Tensor":
    import torch

    from tilewright._torch_private import is_tracing

    if tensor.is_nested or tensor.layout != torch.strided:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{argument} must be a dense tensor, got a {layout} one")
    if differentiable:
        refuse_tangent(argument, tensor)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise NeedsDispatcher(f"{argument} must be a plain tensor, got a {type(tensor).__name__}")
    if tensor.device.type not in ("cpu", "cuda"):
        failure = NeedsDispatcher if tensor.is_meta else ValueError
        raise failure(f"{argument} must be on cpu or cuda, got {tensor.device}")
    if is_tracing():
        raise NeedsDispatcher(f"{argument} must not be traced")
    if differentiable and tensor.requires_grad and torch.is_grad_enabled():
        raise NeedsDispatcher(f"{argument} must not require a gradient; detach it")
    if writable and tensor.is_neg():
        raise ValueError(f"{argument} must hold its own values, got a lazily negated view")
    return tensor.as_subclass(torch.Tensor).detach().resolve_neg()


class TorchHooks(NamedTuple):
    """What the extension needs to read PyTorch's tensors without its headers."""

    tensor: type
    parameter: type
    exchange_table: object
    is_recording: Callable[[], bool]
    is_grad_enabled: Callable[[], bool]
    is_neg: Callable[["torch.Tensor"], bool]
    bump_version: Callable[["torch.Tensor"], None]
    new_empty: Callable[..., "torch.Tensor"]
    dtypes: dict[str, "torch.dtype"]


def torch_hooks() -> TorchHooks:
    import torch

    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise TypeError(f"tilewright needs PyTorch 2.11 or later, got {torch.__version__}")
    from tilewright._torch_private import is_recording

    return TorchHooks(
        tensor=torch.Tensor,
        parameter=torch.nn.Parameter,
        exchange_table=torch.Tensor.__dlpack_c_exchange_api__,
        is_recording=is_recording,
        is_grad_enabled=torch.is_grad_enabled,
        is_neg=torch.Tensor.is_neg,
        bump_version=torch.autograd.graph.increment_version,
        new_empty=torch.Tensor.new_empty,
        dtypes={name: getattr(torch, name) for name in NUMPY_DTYPES},
    )
