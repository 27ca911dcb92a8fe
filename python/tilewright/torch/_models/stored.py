"""Sorts a checkpoint's tensors by the parameters of a transformers model that they stand for."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tilewright._checkpoint import MappedTensor, find_mx, map_tensors
from tilewright._checkpoint.layouts import title
from tilewright._checkpoint.safetensors_file import FLOATS
from tilewright._mx import MXTensor, select_rows
from tilewright._types import Array
from tilewright.torch._models.dense import (
    EXPERT_WEIGHTS,
    expert_settings,
    expert_weights,
    linear_weight,
)
from tilewright.torch._models.packed import MODEL_FORMAT, TENSOR_SCALE_ENDING

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def as_torch(stored: MappedTensor) -> torch.Tensor:
    array = np.require(stored.array, requirements="A")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def _dequantized(weight: MappedTensor, scale: MappedTensor, tile: list[int] | None) -> Any:
    """FP8 with a scale for each tile, as DeepSeek stores its other linears."""
    shape = weight.array.shape
    if tile is None or len(shape) != 2:
        raise ValueError(
            f"{weight.file}: {weight} is FP8, but not a matrix with a weight_block_size"
        )
    grid = [math.ceil(size / step) for size, step in zip(shape, tile, strict=True)]
    if list(scale.array.shape) != grid:
        raise ValueError(
            f"{scale.file}: {scale} must be {grid} to scale tiles of {tile} in {weight}"
        )
    factors = as_torch(scale)
    factors = (factors.view(torch.float8_e8m0fnu) if scale.dtype == "U8" else factors).float()
    factors = factors.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    return as_torch(weight).float().mul_(factors[: shape[0], : shape[1]])


@dataclass
class PackedWeight:
    """What a checkpoint has for one parameter: all of it, or one matrix for each expert."""

    shape: tuple[int, ...]
    """[..., N, K]."""
    whole: MXTensor[Array] | None = None
    matrices: dict[tuple[int, int], MXTensor[Array]] = field(default_factory=dict)
    """By expert and part: the gate's rows come before the up projection's."""
    parts: int = 1

    def run(self, start: int, stop: int) -> MXTensor[Array]:
        """Along the first axis. No other bytes are read."""
        if self.whole is not None:
            return select_rows(self.whole, slice(start, stop))
        _, rows, k = self.shape
        data = np.empty((stop - start, rows, MODEL_FORMAT.data_bytes(k)), np.uint8)
        scale = np.empty((stop - start, rows, MODEL_FORMAT.block_count(k)), np.uint8)
        for (expert, part), matrix in self.matrices.items():
            if start <= expert < stop:
                place = expert - start, slice(part * matrix.shape[0], (part + 1) * matrix.shape[0])
                data[place], scale[place] = matrix.data, matrix.scale
        return MXTensor(data, scale, MODEL_FORMAT.name)


class StoredModel:
    """`packed` has the model's names. `dense` has the checkpoint's, for transformers to load."""

    def __init__(self, folder: Path, skeleton: Any, tile: list[int] | None) -> None:
        self._skeleton, self._parameters = skeleton, skeleton.state_dict()
        conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._folder, self._tile = folder, tile
        self.packed: dict[str, PackedWeight] = {}

        unused = skeleton._keys_to_ignore_on_load_unexpected or ()
        self._tensors = {
            key: stored
            for key, stored in map_tensors(folder, "c").items()
            if not any(re.search(pattern, key) for pattern in unused)
            or self._place(key)[0] in self._parameters
        }
        for key, stored in self._tensors.items():
            if key.endswith(TENSOR_SCALE_ENDING):  # as transformers saves one of our layers
                raise ValueError(f"{stored.file}: {stored} is NVFP4's, and models run only MXFP4")
        for name, found in find_mx(self._tensors).items():
            data, *_ = (self._tensors.pop(key) for key in found.keys)
            self._add(name, found.tensor, data)
        self._require_all_experts()
        for key, stored in self._tensors.items():
            self._require_dense(self._place(key)[0], stored)

    def dense(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        tensors, dense = dict(self._tensors), {}
        for key in [key for key in tensors if tensors[key].dtype.startswith(("F8_E4", "F8_E5"))]:
            weight, keys = (
                tensors.pop(key),
                (key.removesuffix("weight") + "scale", f"{key}_scale_inv"),
            )
            scale = tensors.pop(keys[0], None) or tensors.pop(keys[1], None)
            if scale is None:
                raise ValueError(f"{weight.file}: {weight} lacks its scale, {keys[0]!r}")
            dense[key] = _dequantized(weight, scale, self._tile).to(dtype)
        return dense | {key: as_torch(stored) for key, stored in tensors.items()}

    def shortfall(self) -> dict[str, list[Any]]:
        """The missing and misshapen tensors, if the model needs far more than is stored.

        transformers finds every one, but only after it has allocated them all.
        """
        optional = self._skeleton._keys_to_ignore_on_load_missing or ()
        wanted = {
            name: tensor.shape
            for name, tensor in self._parameters.items()
            if name not in self.packed
            and name not in self._skeleton.all_tied_weights_keys
            and not any(re.search(pattern, name) for pattern in optional)
        }
        elements = sum(stored.array.size for stored in self._tensors.values())
        if sum(map(math.prod, wanted.values())) <= 2 * elements:
            return {"missing_keys": [], "mismatched_keys": []}
        misshapen = []
        for key, stored in self._tensors.items():
            name, pattern = self._place(key)
            given = stored.array.shape
            if (shape := wanted.pop(name, given)) != given and pattern is None:
                misshapen.append((name, given, shape))
        return {"missing_keys": list(wanted), "mismatched_keys": misshapen}

    def _place(self, key: str) -> tuple[str, str | None]:
        """The parameter's name and, if many tensors make it, the pattern that fits this one."""
        if key in self._parameters:
            return key, None
        prefix = self._skeleton.base_model_prefix
        return rename_source_key(key, self._renamings, self._converters, prefix, self._parameters)

    def _shape(self, name: str, about: str) -> tuple[int, ...]:
        if name not in self._parameters:
            raise ValueError(f"{about} is no weight of {type(self._skeleton).__name__}")
        owner, _, leaf = name.rpartition(".")
        module, tied = self._skeleton.get_submodule(owner), self._skeleton.all_tied_weights_keys
        if name in tied or name in tied.values():
            raise ValueError(f"{about} is packed, so it cannot be tied, as config.json asks")
        if leaf == "weight" and (weight := linear_weight(module)) is not None:
            return tuple(weight.shape)
        if leaf in EXPERT_WEIGHTS and expert_settings(module):
            return tuple(expert_weights(module)[EXPERT_WEIGHTS.index(leaf)].shape)
        raise ValueError(
            f"{about} is packed, but neither MXLinear nor MXExperts computes what this "
            f"{type(module).__name__} does; `tilewright quantize --keep` leaves a layer dense"
        )

    def _add(self, key: str, tensor: MXTensor[Array], data: MappedTensor) -> None:
        about = f"{data.file}: {data}"
        if tensor.format != MODEL_FORMAT.name:
            raise ValueError(f"{about} is {title(tensor.format)}, and models run only MXFP4")
        name, pattern = self._place(key)
        if name not in self.packed:
            self.packed[name] = PackedWeight(self._shape(name, about))
        weight = self.packed[name]
        if pattern is None:
            weight.whole, wanted = tensor, weight.shape
        else:
            converter = next(c for c in self._converters if pattern in c.source_patterns)
            steps = [type(operation).__name__ for operation in converter.operations]
            if steps not in _STACKING or len(weight.shape) != 3:
                raise ValueError(
                    f"{about} is packed, so it cannot go through {' and '.join(steps)}"
                )
            experts, rows, k = weight.shape
            expert = int(re.findall(r"\.(\d+)\.", key)[-1])
            if expert >= experts:
                raise ValueError(f"{about} is past the {experts} experts of config.json")
            weight.parts = len(converter.source_patterns)
            weight.matrices[expert, converter.source_patterns.index(pattern)] = tensor
            wanted = (rows // weight.parts, k)
        if tensor.shape != wanted:
            raise ValueError(
                f"{about} holds {list(tensor.shape)} values; config.json implies {list(wanted)}"
            )

    def _require_dense(self, name: str, stored: MappedTensor) -> None:
        if name in self.packed:
            raise ValueError(f"{stored.file}: {stored} makes {name!r} both packed and dense")
        wanted = self._parameters.get(name)
        if wanted is not None and wanted.is_floating_point() and stored.dtype not in FLOATS:
            raise ValueError(f"{stored.file}: {stored} must hold floats, or have an MX scale")

    def _require_all_experts(self) -> None:
        for name, weight in self.packed.items():
            owner, _, leaf = name.rpartition(".")
            for other in EXPERT_WEIGHTS if leaf in EXPERT_WEIGHTS else ():
                if f"{owner}.{other}" not in self.packed:
                    raise ValueError(f"{self._folder}: lacks MXFP4 weights for '{owner}.{other}'")
            for expert, part in () if weight.whole else np.ndindex(weight.shape[0], weight.parts):
                if (expert, part) not in weight.matrices:
                    raise ValueError(
                        f"{self._folder}: lacks MXFP4 weights for expert {expert} of {name!r}"
                    )
