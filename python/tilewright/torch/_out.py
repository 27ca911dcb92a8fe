"""A user's `out`, in a call that goes through PyTorch's dispatcher.

Such a call computes a new tensor and copies it into `out`. The kernel never sees `out`, so the
checks that a direct call would make of it are made here.
"""

import torch
from torch import Tensor

from tilewright import _core
from tilewright._adapter import dtype_name
from tilewright._torch_private import example_value, is_inside_func_transform
from tilewright._types import Placement
from tilewright.torch._library import LIBRARY


def _has_memory(t: Tensor) -> bool:
    return type(t).__torch_dispatch__ is Tensor.__torch_dispatch__ and not t.is_meta


def _placement(t: Tensor) -> Placement | None:
    """A traced tensor has no address, so its offset within its storage stands in for one.

    The result is None if the tensor's sizes are unknown until the graph runs.
    """
    if _has_memory(t):
        return t.data_ptr(), dtype_name(t.dtype), t.shape, t.stride()
    examples = [example_value(size) for size in (t.storage_offset(), *t.shape, *t.stride())]
    known = [size for size in examples if size is not None]
    if len(known) < len(examples):
        return None
    offset, *sizes = known
    return offset * t.itemsize, dtype_name(t.dtype), sizes[: t.ndim], sizes[t.ndim :]


def _check_out(op: str, out: Tensor, names: list[str], inputs: list[Tensor], in_place: str) -> None:
    if is_inside_func_transform():  # Its tensors have no storage to compare.
        return
    if (written := _placement(out)) is None:
        return
    # Real addresses can be compared across storages, which wrap the same memory if they were made
    # from one NumPy array. Offsets can be compared only within a storage.
    is_real = _has_memory(out)
    read = [
        (name, placement)
        for name, t in zip(names, inputs, strict=True)
        if (_has_memory(t) if is_real else t.untyped_storage() is out.untyped_storage())
        and (placement := _placement(t)) is not None
    ]
    _core.check_out(op, written, read, in_place)


# torch.compile cannot trace a look at a tensor's storage, but it does run an operator on its fake
# tensors, which share storages as the real ones do. This operator is composed of no others, so it
# leaves nothing in the compiled graph. It must not stay there: an optimiser that removes a copy
# makes tensors overlap that did not in the user's program.
LIBRARY.define("check_out(str op, Tensor out, str[] names, Tensor[] inputs, str in_place) -> ()")
for _key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
    LIBRARY.impl("check_out", _check_out, _key)
_TRACED_CHECK_OUT = torch.ops.tilewright.check_out.default


def refuse_overlap(op: str, out: object, inputs: dict[str, Tensor], in_place: str = "") -> None:
    """Refuses an `out` that overlaps itself or an input. It may be exactly the input `in_place`."""
    if isinstance(out, Tensor):
        check = _TRACED_CHECK_OUT if torch.compiler.is_dynamo_compiling() else _check_out
        check(op, out, list(inputs), list(inputs.values()), in_place)


def copy_into(op: str, out: object, result: Tensor) -> Tensor:
    """Gives `out`, if there is one, the values of `result` and its place in the autograd graph."""
    if out is None:
        return result
    if not isinstance(out, Tensor):
        kind = type(out).__name__
        raise TypeError(
            f"{op}: out must be a PyTorch tensor to be traced or differentiated, got {kind}"
        )
    if out.dtype != result.dtype:
        wanted, given = dtype_name(result.dtype), dtype_name(out.dtype)
        raise TypeError(f"{op}: out must have dtype {wanted}, got {given}")
    if out.shape != result.shape:
        raise ValueError(f"{op}: out must have shape {list(result.shape)}, got {list(out.shape)}")
    if out.device != result.device:
        raise ValueError(f"{op}: out must be on {result.device}, got {out.device}")
    return out.copy_(result)
