"""Quantised weights that no packed layer runs, and that a model therefore holds as floats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tilewright._checkpoint import MappedTensor
from tilewright._mx import MXTensor, mx_dequantize
from tilewright._types import Array


def torch_dtype(stored: MappedTensor) -> torch.dtype:
    name = "float4_e2m1fn_x2" if stored.dtype == "F4" else stored.array.dtype.name
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def as_torch(stored: MappedTensor) -> torch.Tensor:
    """Over the same memory, unless that is misaligned."""
    array = np.require(stored.array, requirements="A")
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(stored))


@dataclass(frozen=True)
class Expanded:
    """It keeps the stored form too, so that a save can write that again."""

    parts: Sequence[MappedTensor]
    """The data, and then its scales."""

    def values(self) -> torch.Tensor:
        """As float32."""
        raise NotImplementedError


@dataclass(frozen=True)
class ExpandedMX(Expanded):
    tensor: MXTensor[Array]
    transposed: bool

    def values(self) -> torch.Tensor:
        values = torch.from_numpy(mx_dequantize(self.tensor))
        return values.mT.contiguous() if self.transposed else values


@dataclass(frozen=True)
class ExpandedFP8(Expanded):
    tile: tuple[int, int]
    """The rows and columns that share a scale."""

    def values(self) -> torch.Tensor:
        weight, scale = map(as_torch, self.parts)
        factors = (
            scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        ).float()
        factors = factors.reshape(_grid(weight.shape, self.tile))
        rows, columns = (
            torch.arange(size) // step for size, step in zip(weight.shape, self.tile, strict=True)
        )
        return weight.float().mul_(factors[rows][:, columns])


def _grid(shape: Sequence[int], tile: tuple[int, int]) -> tuple[int, ...]:
    return tuple(math.ceil(size / step) for size, step in zip(shape, tile, strict=True))


def _tile_of(
    weight: MappedTensor, scale: MappedTensor, tiles: list[tuple[int, int]]
) -> tuple[int, int]:
    if weight.array.ndim != 2 or not weight.array.size:
        raise ValueError(f"{weight.file}: {weight} is FP8, which we expand only in a matrix")
    shape, given = weight.array.shape, scale.array.shape
    if scale.array.size == 1:
        return shape[0], shape[1]
    if given in (shape[:1], (shape[0], 1)):
        return 1, shape[1]
    for tile in tiles:
        if given == _grid(shape, tile):
            return tile
    wanted = (
        f"{list(_grid(shape, tiles[0]))} to scale tiles of {list(tiles[0])} in"
        if tiles
        else "one number, or one for each row, unless config.json gives the size of the tiles in"
    )
    raise ValueError(f"{scale.file}: {scale} must be {wanted} {weight}")


def find_fp8(
    tensors: Mapping[str, MappedTensor], tiles: list[tuple[int, int]]
) -> Iterator[tuple[str, ExpandedFP8]]:
    """The FP8 weights that have a scale for the tensor, for each row or for each tile."""
    for key, weight in tensors.items():
        if weight.dtype.startswith(("F8_E4", "F8_E5")):
            keys = (f"{key}_scale", f"{key}_scale_inv", key.removesuffix("weight") + "scale")
            if (scale := next((tensors[k] for k in keys if k in tensors), None)) is None:
                wanted = " or ".join(map(repr, keys))
                raise ValueError(f"{weight.file}: {weight} lacks its scale, {wanted}")
            yield key, ExpandedFP8((weight, scale), _tile_of(weight, scale, tiles))
