"""Finds the parts of MX tensors among a checkpoint's keys.

Other quantisers use the same names, so the dtypes decide, and then the shapes must agree.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright._checkpoint.layouts import (
    E4M3,
    E5M2,
    E8M0,
    LAYOUTS,
    MAX_MX_AXES,
    PACKED,
    TENSOR_SCALE_ENDINGS,
    Layout,
    Part,
    for_each_matrix,
    tensor_scale_shapes,
    title,
)
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._formats import FORMATS
from tilewright._mx import MXTensor
from tilewright._types import Array

_Tensors: TypeAlias = Mapping[str, MappedTensor]


@dataclass(frozen=True)
class StoredMX:
    tensor: MXTensor[Array]
    """[..., N, K], over uint8 views of the stored data and block scales."""
    keys: tuple[str, ...]
    """The keys of all the tensor's parts, starting with the data."""


def _stem(key: str, part: Part) -> str | None:
    """Returns `key` without the part's ending, or None if it has another ending.

    An ending that is a bare word, such as `weight`, must be the key's whole last component.
    """
    if not key.endswith(part.ending):
        return None
    if part.ending.isalpha() and key.rpartition(".")[2] != part.ending:
        return None
    return key.removesuffix(part.ending)


def is_block_scale(key: str) -> bool:
    """Judges by the key alone, since the scale's data may be in another shard."""
    return any(_stem(key, layout.scale) is not None for layout in LAYOUTS)


def _lacks(tensor: MappedTensor, what: str, *keys: str) -> ValueError:
    return ValueError(f"{tensor.file}: {tensor} lacks its {what}, {' or '.join(map(repr, keys))}")


def _misfit(
    stored: MappedTensor, part: Part, shape: object, role: str, data: MappedTensor
) -> ValueError:
    wanted = f"{' or '.join(part.dtypes)} {shape}"
    return ValueError(f"{stored.file}: {stored} must be {wanted} to be the {role} of {data}")


@dataclass(frozen=True)
class _Candidate:
    """A stored tensor that has the key of a layout's data."""

    layout: Layout
    stem: str
    data: MappedTensor
    tensors: _Tensors

    def key(self, part: Part) -> str:
        return self.stem + part.ending

    def stored(self, part: Part | None) -> MappedTensor | None:
        return None if part is None else self.tensors.get(self.key(part))

    def required(self, part: Part, role: str) -> MappedTensor:
        if (stored := self.stored(part)) is None:
            raise _lacks(self.data, role, self.key(part))
        return stored

    def has_the_dtypes(self) -> bool:
        layout, scale = self.layout, self.stored(self.layout.scale)
        if scale is None:
            return False
        return self.data.dtype in layout.data.dtypes and scale.dtype in layout.scale.dtypes

    def is_lookalike(self) -> bool:
        """Whether the scale's shape shows this to be another format with the same keys and dtypes.

        A tensor that has the layout's tensor scale is no lookalike, so its wrong shapes are errors.
        """
        if not self.layout.has_lookalikes or self.stored(self.layout.tensor_scale):
            return False
        rows, scale = self.data.array, self.required(self.layout.scale, "scale")
        return rows.ndim == 0 or scale.array.shape != self.scale_shape(rows)

    def scale_shape(self, rows: Array) -> tuple[int, ...]:
        format = FORMATS[self.layout.format]
        return (*rows.shape[:-1], format.block_count(format.elements_in(rows.shape[-1])))

    def rows(self) -> Array:
        """The data as [..., N, bytes]."""
        data, format = self.data, FORMATS[self.layout.format]
        rows, shape = data.array, data.array.shape
        if self.layout.has_block_axis:
            block_bytes = format.data_bytes(format.block)
            if data.dtype not in PACKED or len(shape) < 2 or shape[-1] != block_bytes:
                pattern = f"[..., K / {format.block}, {block_bytes}]"
                raise ValueError(f"{data.file}: {data} must be U8 {pattern}")
            rows = rows.reshape(*shape[:-2], shape[-2] * shape[-1])
        if not 1 <= rows.ndim <= MAX_MX_AXES:
            raise ValueError(f"{data.file}: {data} must have 1 to {MAX_MX_AXES} axes")
        k = format.elements_in(rows.shape[-1])
        if k % format.block and not format.allows_partial_block:
            raise ValueError(
                f"{data.file}: {data} has rows of {k} values, and {title(format.name)} needs a "
                f"multiple of {format.block}"
            )
        return rows

    def block_scales(self, rows: Array) -> Array:
        scale, shape = self.required(self.layout.scale, "scale"), self.scale_shape(rows)
        if scale.dtype not in self.layout.scale.dtypes or scale.array.shape != shape:
            raise _misfit(scale, self.layout.scale, list(shape), "scale", self.data)
        return scale.array

    def tensor_scale(self, rows: Array) -> Array | None:
        """The tensor scale as a multiplier, or None if the layout has none."""
        if (part := self.layout.tensor_scale) is None:
            return None
        stored, shape = self.required(part, "tensor scale"), rows.shape[:-1]
        values = for_each_matrix(stored.array, shape) if stored.dtype in part.dtypes else None
        if values is None:
            raise _misfit(stored, part, tensor_scale_shapes(shape), "tensor scale", self.data)
        if self.layout.tensor_scale_divides:
            with np.errstate(all="ignore"):  # Inf and NaN reach the values, as a block scale's do.
                np.divide(1, values, out=values)
        return values

    def read(self) -> StoredMX:
        layout = self.layout
        keys = tuple(map(self.key, layout.parts))
        for ending in (*TENSOR_SCALE_ENDINGS, *layout.refused):
            if (other := self.tensors.get(self.stem + ending)) and other.name not in keys:
                raise ValueError(
                    f"{other.file}: {other} changes {self.data}, and has no place in "
                    f"{title(layout.format)}"
                )
        rows = self.rows()
        data, scale = rows.view(np.uint8), self.block_scales(rows).view(np.uint8)
        tensor = MXTensor(data, scale, layout.format, tensor_scale=self.tensor_scale(rows))
        return StoredMX(tensor, keys)


def _candidates(data: MappedTensor, tensors: _Tensors) -> Iterator[_Candidate]:
    for layout in LAYOUTS:
        if (stem := _stem(data.name, layout.data)) is not None:
            yield _Candidate(layout, stem, data, tensors)


def _require_another_format(candidates: list[_Candidate], is_alone: bool) -> None:
    """For a tensor whose dtypes fit no layout: raises if its keys say that it should be MX.

    `is_alone` means that its module holds no other tensor, apart from biases.
    """
    first = candidates[0]
    data, scale = first.data, first.stored(first.layout.scale)
    if first.layout.has_block_axis:
        if scale or data.dtype in PACKED:
            first.read()  # raises the reason
    elif data.name.endswith("_packed"):
        kind = "packed integers" if data.dtype == "I32" else "another format"
        scale = first.required(first.layout.scale, "scale")
        raise ValueError(f"{data.file}: {data} with {scale} is {kind}, not MXFP4 or NVFP4")
    elif data.dtype in PACKED:
        # Whatever the format, these bytes need some scale. bitsandbytes stores one column of them,
        # and has its scales under the weight's own name.
        is_matrix = data.array.ndim >= 2 and data.array.shape[-1] > 1
        if is_alone and (data.dtype != "U8" or is_matrix):
            keys = dict.fromkeys(candidate.key(candidate.layout.scale) for candidate in candidates)
            raise _lacks(data, "scale", *keys)
        for candidate in candidates:  # Integer formats also have two scales, but wide float ones.
            scale = candidate.stored(candidate.layout.scale)
            if candidate.stored(candidate.layout.tensor_scale) and (
                scale is None or scale.dtype in E8M0
            ):
                candidate.read()  # raises the reason


def _require_data(stored: MappedTensor, tensors: _Tensors) -> None:
    """Raises if `stored` is a scale of some layout and its data, in whatever format, is missing."""
    keys: dict[str, None] = {}
    is_scale = False
    for layout in LAYOUTS:
        for part in (layout.scale, layout.tensor_scale):
            if part and (stem := _stem(stored.name, part)):
                keys[stem + layout.data.ending] = None
                is_scale |= stored.dtype in part.dtypes
    # ModelOpt's fused experts are `X` with `X_weight_scale`, a layout that is left out.
    fused = stored.name.rpartition("_weight_scale")[0]
    if is_scale and not any(key in tensors for key in (*keys, fused)):
        raise _lacks(stored, "data", *keys)


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def find_mx(tensors: _Tensors) -> dict[str, StoredMX]:
    """Finds all MX tensors, and names each by its data's key.

    The name leaves out a `_blocks`, `.blocks` or `_packed` ending.
    """
    members = Counter(_module(key) for key in tensors if not key.endswith("bias"))
    found: dict[str, StoredMX] = {}
    for key, stored in tensors.items():
        candidates = list(_candidates(stored, tensors))
        match = next((candidate for candidate in candidates if candidate.has_the_dtypes()), None)
        if not candidates:
            _require_data(stored, tensors)
        elif match is None:
            _require_another_format(candidates, is_alone=members[_module(key)] == 1)
        elif not match.is_lookalike():
            name, tensor = match.stem + match.layout.name_ending, match.read()
            if (first := found.setdefault(name, tensor)) is not tensor:
                raise ValueError(f"{stored.file}: {first.keys[0]!r} and {key!r} both hold {name!r}")
    return found


def _may_be_mx(stored: MappedTensor, tensors: _Tensors) -> bool:
    """Whether it looks like packed weights or block scales, in whatever layout."""
    if stored.dtype.startswith(("F4", "F6_")):
        return True
    if stored.array.ndim < 2:
        return False
    if "scale" not in stored.name.rpartition(".")[2]:
        return stored.dtype == "U8" and re.search("weight|_proj|blocks$", stored.name) is not None
    weight = tensors.get(f"{_module(stored.name)}.weight".removeprefix("."))
    if weight and weight.dtype in E4M3 + E5M2 and weight.array.ndim:
        # FP8 with a scale for each tile or each row is no MX format.
        *rows, k = weight.array.shape
        if stored.array.shape != (*rows, FORMATS["e4m3"].block_count(k)):
            return False
    return stored.dtype in E8M0 + E4M3


def require_no_unread_mx(tensors: _Tensors) -> None:
    """Raises if a tensor looks quantised, so that an empty `find_mx` result can be trusted."""
    for stored in tensors.values():
        if _may_be_mx(stored, tensors):
            raise ValueError(
                f"{stored.file}: holds no MX tensor that we can read; {stored} belongs to a "
                "quantised weight in an unknown layout"
            )
