"""Reads the NVFP4 experts that ModelOpt leaves fused, as it does Llama 4's and gpt-oss's.

The codes keep the dense weight's key and its order of axes, so K may come before N. Only the model
knows which rows are the gate's, which is why `load_mx` leaves this layout out.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tilewright._checkpoint import MappedTensor, StoredMX
from tilewright._checkpoint.layouts import for_each_matrix
from tilewright._formats import FORMATS
from tilewright._mx import MXTensor
from tilewright._types import Array
from tilewright.torch._models.names import Names, Place

_ENDINGS = ("", "_weight_scale", "_weight_scale_2")
_NVFP4 = FORMATS["nvfp4"]


class FusedExperts(NamedTuple):
    key: str
    stored: StoredMX
    is_k_first: bool


def _fits(data: Array, scale: Array) -> bool:
    """Whether they are the parts of [E, N, K]."""
    block_bytes = _NVFP4.data_bytes(_NVFP4.block)
    return bool(data.shape == (*scale.shape[:-1], scale.shape[-1] * block_bytes))


def _factors(stored: MappedTensor, rows: tuple[int, ...], names: Names, place: Place) -> Array:
    """The file has one number in all, one for each expert, or one each for its gate and its up."""
    if stored.dtype == "F32":
        if (factors := for_each_matrix(stored.array, rows)) is not None:
            return factors
        experts, count = rows
        if stored.array.shape == (experts, 2) and place.name.endswith("gate_up_proj"):
            if names.is_interleaved(place):
                return np.tile(stored.array, count // 2)
            return np.repeat(stored.array, count // 2, axis=1)
    raise ValueError(f"{stored.file}: {stored} must be F32 with one tensor scale for each matrix")


def find_fused_experts(tensors: Mapping[str, MappedTensor], names: Names) -> Iterator[FusedExperts]:
    for key, data in tensors.items():
        keys = tuple(key + ending for ending in _ENDINGS)
        if not all(part in tensors for part in keys) or (place := names.place(key)) is None:
            continue
        _, scale, tensor_scale = (tensors[part] for part in keys)
        if (data.dtype, data.array.ndim, scale.dtype, scale.array.ndim) != ("U8", 3, "F8_E4M3", 3):
            raise ValueError(f"{data.file}: {data} and {scale} must be U8 and F8_E4M3, of 3 axes")
        codes, scales = data.array, scale.array.view(np.uint8)
        if is_k_first := not _fits(codes, scales):
            codes, scales = codes.swapaxes(1, 2), scales.swapaxes(1, 2)
        if not _fits(codes, scales):
            raise ValueError(f"{scale.file}: {scale} must have a scale for each block of {data}")
        factors = _factors(tensor_scale, codes.shape[:2], names, place)
        tensor = MXTensor(codes, scales, _NVFP4.name, tensor_scale=factors)
        yield FusedExperts(key, StoredMX(tensor, keys), is_k_first)
