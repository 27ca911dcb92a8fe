"""Finds the data and the scales of MX tensors among a checkpoint's keys.

Other quantisers use the same names, so the dtypes decide, and then the shapes must agree.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._mx import Format, MXTensor
from tilewright._types import Array

BLOCK = 32
MAX_MX_AXES = 12
"""As for every operator."""

_Tensors: TypeAlias = Mapping[str, MappedTensor]

_PACKED = ("U8", "I8", "F4")
_SCALES = ("U8", "F8_E8M0")
_FP8: dict[str, Format] = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}

# The endings of a scale's key, and of the keys that its data may have.
_DATA_OF = {
    "_scales": ("_blocks",),
    ".scales": (".blocks",),
    "weight_scale": ("weight_packed", "weight"),
    ".scale": (".weight",),
}


@dataclass(frozen=True)
class MXPair:
    tensor: MXTensor[Array]
    """[..., N, K], over uint8 views of the two stored tensors."""
    keys: tuple[str, str]
    """Of the data and of the scale."""


def _lacks(tensor: MappedTensor, what: str, key: str) -> ValueError:
    return ValueError(f"{tensor.file}: {tensor} lacks its {what}, {key!r}")


def _scale_of(data: MappedTensor, key: str, tensors: _Tensors) -> MappedTensor:
    if key not in tensors:
        raise _lacks(data, "scale", key)
    return tensors[key]


def _scale_shape(rows: Array, format: Format) -> tuple[int, ...]:
    k = rows.shape[-1] * (2 if format == "e2m1" else 1)
    return (*rows.shape[:-1], -(-k // BLOCK))


def _pair(data: MappedTensor, rows: Array, scale: MappedTensor, format: Format) -> MXPair:
    if not 1 <= rows.ndim <= MAX_MX_AXES:
        raise ValueError(f"{data.file}: {data} must have 1 to {MAX_MX_AXES} axes")
    shape = _scale_shape(rows, format)
    if scale.dtype not in _SCALES or scale.array.shape != shape:
        raise ValueError(
            f"{scale.file}: {scale} must be U8 or F8_E8M0 {list(shape)} to be the scale of {data}"
        )
    tensor = MXTensor(rows.view(np.uint8), scale.array.view(np.uint8), format)
    return MXPair(tensor, (data.name, scale.name))


def _gpt_oss(data: MappedTensor, tensors: _Tensors) -> MXPair | None:
    key = data.name.removesuffix("blocks") + "scales"
    if data.dtype not in _PACKED and key not in tensors:
        return None
    scale = _scale_of(data, key, tensors)
    shape = data.array.shape
    if data.dtype not in _PACKED or len(shape) < 2 or shape[-1] != BLOCK // 2:
        raise ValueError(f"{data.file}: {data} must be U8 [..., K / 32, 16]")
    return _pair(data, data.array.reshape(*shape[:-2], shape[-2] * shape[-1]), scale, "e2m1")


def _compressed_tensors(data: MappedTensor, tensors: _Tensors) -> MXPair:
    weight = data.name.removesuffix("_packed")
    scale = _scale_of(data, f"{weight}_scale", tensors)
    if data.dtype not in _PACKED or scale.dtype not in _SCALES:
        kind = {"I32": "packed integers"}.get(data.dtype, "another format")
        kind = "NVFP4" if scale.dtype == "F8_E4M3" else kind
        raise ValueError(f"{data.file}: {data} with {scale} is {kind}, not MXFP4")
    for extra in ("global_scale", "zero_point", "g_idx"):
        if other := tensors.get(f"{weight}_{extra}"):
            raise ValueError(f"{other.file}: {other} changes {data}, and has no place in MXFP4")
    return _pair(data, data.array, scale, "e2m1")


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _plain_name(data: MappedTensor, tensors: _Tensors, is_alone: bool) -> MXPair | None:
    """DeepSeek-V4's experts, and MXFP8."""
    key = data.name.removesuffix("weight") + "scale"
    scale = tensors.get(key)
    if data.dtype in _FP8:
        scale, format = scale or tensors.get(f"{data.name}_scale"), _FP8[data.dtype]
        if not (scale and scale.dtype in _SCALES and data.array.ndim):
            return None
        is_mx = scale.array.shape == _scale_shape(data.array, format)  # else tiles share a scale
        return _pair(data, data.array, scale, format) if is_mx else None
    if data.dtype not in _PACKED:
        return None
    if is_alone and data.dtype != "U8":  # whatever the format, these bytes need some scale
        raise _lacks(data, "scale", key)
    if data.dtype == "F4":
        scale = scale or tensors.get(f"{data.name}_scale")
    return _pair(data, data.array, scale, "e2m1") if scale and scale.dtype in _SCALES else None


def _require_data(scale: MappedTensor, tensors: _Tensors) -> None:
    for ending, data_endings in _DATA_OF.items():
        if scale.name.endswith(ending):
            keys = [scale.name.removesuffix(ending) + data for data in data_endings]
            if not any(key in tensors for key in keys):
                raise _lacks(scale, "data", keys[0])


def pair_mx(tensors: _Tensors) -> dict[str, MXPair]:
    """Named by the data's key, less a `_blocks`, `.blocks` or `_packed` ending."""
    members = Counter(_module(key) for key in tensors if not key.endswith("bias"))
    pairs: dict[str, MXPair] = {}
    for key, stored in tensors.items():
        name, pair = key, None
        if key.endswith(("_blocks", ".blocks")):
            name, pair = key[: -len("_blocks")], _gpt_oss(stored, tensors)
        elif key.endswith("weight_packed"):
            name, pair = key.removesuffix("_packed"), _compressed_tensors(stored, tensors)
        elif key.rpartition(".")[2] == "weight":
            pair = _plain_name(stored, tensors, is_alone=members[_module(key)] == 1)
        elif stored.dtype in _SCALES:
            _require_data(stored, tensors)
        if pair and (first := pairs.setdefault(name, pair)) is not pair:
            raise ValueError(f"{stored.file}: {first.keys[0]!r} and {key!r} both hold {name!r}")
    return pairs
