"""The types that annotate the package and the extension. PyTorch need not be installed."""

from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import numpy as np

if TYPE_CHECKING:
    import torch

    from tilewright._formats import Format

Array: TypeAlias = np.ndarray[Any, Any]
Tensor: TypeAlias = Union[Array, "torch.Tensor"]
DType: TypeAlias = Union[np.dtype[Any], type[np.generic], "torch.dtype", str]
Device: TypeAlias = Union[str, int, "torch.device"]

# A function returns a NumPy array for NumPy arrays, and a PyTorch tensor for PyTorch tensors.
SameKind = TypeVar("SameKind", bound=Tensor)
# The kind of the tensors that an object holds.
HeldKind = TypeVar("HeldKind", bound=Tensor, covariant=True)
Result = TypeVar("Result")

# One tensor, or a tuple of them. The shape of an argument decides, which no type can express.
OneOrSeveral: TypeAlias = Any

# The extension takes related arguments as the plain tuples below. Building a named tuple would add
# a tenth to the time of a small call.

# An MXTensor: data, scale, format, k, tensor_scale.
Parts: TypeAlias = tuple[SameKind, SameKind, "Format", int, SameKind | None]
# The same as a user gives them, where k may be left for the data to tell.
UncheckedParts: TypeAlias = tuple[Tensor, Tensor, str, int | None, Tensor | None]

# A hyper-connection: weight, scale, bias, iters, eps, norm_eps.
Connection: TypeAlias = tuple[Tensor, Tensor, Tensor, int, float, float]

# How a scatter groups its rows: the index, its sorted form from a ScatterPlan, whether the index is
# an indptr, `dim` (None for the index's last axis), and the result's length along `dim` (None if
# the index must tell).
Groups: TypeAlias = tuple[Tensor, Tensor | None, bool, int | None, int | None]

# A Graph: the offsets of its sources, those of its targets, and its sorted edges.
GraphParts: TypeAlias = tuple[Tensor, Tensor, Tensor]

ExpertBlock: TypeAlias = tuple[
    SameKind,  # x
    Tensor,  # index
    Tensor,  # weight
    Parts[Tensor],  # gate
    Parts[Tensor],  # up
    Parts[Tensor],  # down
    Tensor | None,  # gate_bias
    Tensor | None,  # up_bias
    Tensor | None,  # down_bias
    float,  # alpha
    float,  # limit
    float,  # up_offset
    int,  # first_expert
    int | None,  # total_experts
]

# Where a traced tensor lies: its offset in bytes within its storage, dtype, shape and strides.
Placement: TypeAlias = tuple[int, str, list[int], list[int]]

# How a call would be split among threads or launched on a GPU, as `tilewright plan --json` shows.
Plan: TypeAlias = dict[str, Any]
