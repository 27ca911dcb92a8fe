"""Works through stored weights a few rows at a time, so that none is ever in memory whole."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright._finite import gradient_report
from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor, mx_dequantize
from tilewright._rounding import largest_magnitude
from tilewright._types import Array

PIECE = 1 << 19
"""The most elements in memory at once, unless one row has more."""

Index: TypeAlias = tuple[int | slice, ...]
Rounder: TypeAlias = Callable[[Index, Array], MXTensor[Any]]
"""Packs some rows of a weight, given their place and their float32 values."""


@dataclass(frozen=True)
class Rounded:
    weight: MXTensor[Array]
    norm: float
    """Of the stored weight."""
    change: float
    """The norm of what rounding changed. It is not finite if the weight cannot be packed."""


def _pieces(rows: Array) -> Iterator[tuple[Index, Array]]:
    """Each run of the rows [..., N, K] with its float32 values. None spans two matrices."""
    *stack, n, k = rows.shape
    step = max(1, PIECE // k)
    for *matrix, piece in np.ndindex(*stack, math.ceil(n / step)):
        index = (*matrix, slice(piece * step, (piece + 1) * step))
        with np.errstate(over="ignore", invalid="ignore"):  # `Rounded.change` reports both.
            values = rows[index].astype(np.float32, order="C")
        yield index, values


def largest_in(rows: Array) -> float:
    return max(largest_magnitude(values) for _, values in _pieces(rows))


def have_same_values(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    pairs = zip(_pieces(first), _pieces(second), strict=True)
    return all(np.array_equal(ours, theirs) for (_, ours), (_, theirs) in pairs)


def rounded(
    rows: Array, format: Format, rounder: Rounder, add_bytes: Callable[[int], None]
) -> Rounded:
    """Collects what `rounder` makes of each piece. Any tensor scale is kept for each row."""
    description, (*leading, k) = FORMATS[format], rows.shape
    data = np.empty((*leading, description.data_bytes(k)), np.uint8)
    scale = np.empty((*leading, description.block_count(k)), np.uint8)
    tensor_scale = np.empty(leading, np.float32) if description.has_tensor_scale else None
    norm = change = 0.0
    for index, values in _pieces(rows):
        packed = rounder(index, values)
        data[index] = np.asarray(packed.data).view(np.uint8)
        scale[index] = np.asarray(packed.scale).view(np.uint8)[:, : scale.shape[-1]]
        if tensor_scale is not None:
            tensor_scale[index] = np.asarray(packed.tensor_scale)
        with np.errstate(over="ignore", invalid="ignore"):
            difference = np.asarray(mx_dequantize(packed)) - values
        norm = math.hypot(norm, gradient_report([values]).norm)
        change = math.hypot(change, gradient_report([difference]).norm)
        if not math.isfinite(change):
            break
        add_bytes(rows[index].nbytes)
    return Rounded(MXTensor(data, scale, format, tensor_scale=tensor_scale), norm, change)
