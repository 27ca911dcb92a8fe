"""Which of PyG's calls and tensors the kernels can serve."""

from functools import cache
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex, Index

from tilewright import _core
from tilewright._torch_private import is_inside_func_transform, is_recording

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

LEAST_VALUES = 1 << 19
"""With fewer values in all its messages, a call takes PyG about as long as our Python takes."""
LEAST_WIDTH = 4
"""Narrower messages take PyG less time than sorting their edges takes."""


def is_worth_sorting(edges: int, width: int) -> bool:
    """Whether a call gains even on a new graph.

    The answer must not depend on what has been remembered. Otherwise a checkpointed layer could
    take another route when it is recomputed, and equal calls could round differently.
    """
    return width >= LEAST_WIDTH and edges * width >= LEAST_VALUES


def is_large(rows: Tensor, axis: int, edges: int) -> bool:
    """Like `is_worth_sorting`, for a message on each edge that is as wide as one of these rows."""
    count = rows.size(axis)
    return count > 0 and is_worth_sorting(edges, rows.numel() // count)


def is_eager() -> bool:
    """Whether tensors have contents that may be compared, and nothing is recording the call."""
    return not (torch.compiler.is_compiling() or is_recording() or is_inside_func_transform())


@cache
def _supported_gpus() -> set[int]:
    return {gpu["index"] for gpu in _core.gpu_info()["gpus"]}


def _is_ordinary(value: object) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    if value.layout != torch.strided or value.numel() == 0:
        return False
    if value.is_cuda:  # A comparison waits for the GPU, which the capture of a CUDA graph forbids.
        is_supported = value.device.index in _supported_gpus()
        return is_supported and not torch.cuda.is_current_stream_capturing()
    return value.is_cpu


def are_floats(value: object) -> TypeGuard[Tensor]:
    return _is_ordinary(value) and value.dtype in _FLOATS


def plain_index(value: object, ndim: int, beside: Tensor) -> Tensor | None:
    """The index without PyG's wrapper, or None unless it is one for the tensor `beside`."""
    index = value.as_tensor() if isinstance(value, EdgeIndex | Index) else value
    if not _is_ordinary(index) or index.dtype not in (torch.int64, torch.int32):
        return None
    return index if index.ndim == ndim and index.device == beside.device else None


def plain_edges(value: object, beside: Tensor) -> Tensor | None:
    """Like `plain_index`, for an `edge_index`."""
    edges = plain_index(value, 2, beside)
    return edges if edges is not None and len(edges) == 2 else None
