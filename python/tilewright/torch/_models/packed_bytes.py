"""`MXLinear.weight.data`, which is bytes where code for dense layers expects the weight's values.

Such code would compute with the bytes and never notice, so they allow only what suits bytes.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from tilewright.torch._models.read_only import (
    WAY_OUT,
    Function,
    call_with,
    leaves,
    mapped,
    refuse_change,
    written,
)

# The names are without their leading and trailing underscores.
_REARRANGING = {
    *("getitem", "setitem", "iter", "view", "view_as", "reshape", "flatten", "unflatten", "t"),
    *("transpose", "permute", "squeeze", "unsqueeze", "expand", "narrow", "select", "index_select"),
    *("split", "chunk", "tensor_split", "unbind", "cat", "stack", "repeat_interleave", "copy"),
}
_FOR_BYTES = _REARRANGING | {
    *("get", "size", "dim", "numel", "nelement", "len", "stride", "storage_offset", "hash", "dir"),
    *("element_size", "data_ptr", "untyped_storage", "get_device", "repr", "format", "bool"),
    *("to", "cpu", "cuda", "clone", "detach", "contiguous", "pin_memory", "deepcopy", "reduce_ex"),
    *("numpy", "array", "dlpack", "dlpack_device", "tolist", "item", "byte", "int", "long"),
    *("new_empty", "new_zeros", "empty_like", "zeros_like"),
    *("eq", "ne", "equal", "isclose", "allclose", "any", "all", "unique", "bincount"),
    *("and", "or", "xor", "invert", "lshift", "rshift"),
}


def _refuse(cause: Exception | None = None) -> NoReturn:
    raise NotImplementedError(
        "`weight.data` holds packed bytes, so merging an adapter and other arithmetic on it cannot "
        f"work; `weight.float()` gives the values, and `weight_packed` the plain bytes. {WAY_OUT}"
    ) from cause


def _holds_values(value: object) -> bool:
    """Floats of one byte do not count: they are PyTorch's own names for packed bytes."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


def _is_bytes(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.uint8


def _plain(value: object) -> object:
    return value.as_subclass(torch.Tensor) if isinstance(value, PackedBytes) else value


def _marked(result: Any) -> object:
    if _holds_values(result):
        _refuse()
    return result.as_subclass(PackedBytes) if _is_bytes(result) else result


class PackedBytes(torch.Tensor):
    """They can be moved, rearranged, compared, saved, and given to tilewright's operators."""

    @classmethod
    def __torch_function__(
        cls,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", None) == "tilewright":
            return call_with(func, args, kwargs, _plain)
        name = func.__name__.strip("_")
        operands = [_plain(value) for value in leaves([args, *kwargs.values()])]
        is_for_bytes = name in _FOR_BYTES or name.startswith(("is_", "bitwise_"))
        if not is_for_bytes or any(map(_holds_values, operands)):
            _refuse()
        is_write = any(isinstance(target, cls) for target in written(func, args, kwargs))
        if is_write and not any(map(_is_bytes, operands[1:])):
            refuse_change()  # Only bytes may replace bytes.
        try:
            result = call_with(func, args, kwargs, _plain)
        except RuntimeError as error:
            if (
                name in _REARRANGING
            ):  # The caller expected K columns, and 4-bit data has half as many.
                _refuse(error)
            raise
        if name in ("and", "rshift", "reduce_ex"):  # Whoever takes bytes apart knows what they are.
            return result
        return mapped(_marked, result)
