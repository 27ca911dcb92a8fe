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


def _placement(traced: Tensor) -> Placement | None:
    """A traced tensor has no address, so its offset within its storage stands in for one.

    The result is None if the tensor's sizes are unknown until the graph runs.
    """
    sizes = (traced.storage_offset(), *traced.shape, *traced.stride())
    known = [value for size in sizes if (value := example_value(size)) is not None]
    if len(known) < len(sizes):
        return None
    offset, shape, strides = known[0], known[1 : traced.ndim + 1], known[traced.ndim + 1 :]
    return offset * traced.itemsize, dtype_name(traced.dtype), shape, strides


def _check_out(op: str, out: Tensor, names: list[str], inputs: list[Tensor], in_place: str) -> None:
    if is_inside_func_transform():  # Its tensors have no storage to compare.
        return
    named = zip(names, inputs, strict=True)
    if _has_memory(out):
        _core.check_out(op, out, [(name, t) for name, t in named if _has_memory(t)], in_place)
    elif written := _placement(out):
        storage = out.untyped_storage()
        placed = [(name, _placement(t)) for name, t in named if t.untyped_storage() is storage]
        _core.check_out(op, written, [(name, place) for name, place in placed if place], in_place)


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
