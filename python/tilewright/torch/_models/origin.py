"""What a loaded model remembers of its checkpoint, so that a save loses none of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tilewright._checkpoint import MappedTensor
from tilewright._checkpoint.layouts import weights_of
from tilewright._checkpoint.rule import IN_A_BLOCK
from tilewright._checkpoint.settings import Settings
from tilewright._formats import Format
from tilewright._mx import MXTensor
from tilewright._types import Array
from tilewright.torch._models.expanded import Expanded, as_torch, torch_dtype
from tilewright.torch._models.names import Names, Place

_ACTIVATION_SCALE = re.compile(
    r"(.*\.)?(input|output|prob_output|q|k|v|kv)_(global_scale|scale|scale_2|zero_point)"
    r"|.*_proj_input_scale"  # Fused experts have no module for each projection.
    r"|.*\.(k_proj\.k|v_proj\.v)_bias"  # ModelOpt subtracts these before it rounds the cache.
)


class PartForm(NamedTuple):
    """How the data or the scales of a packed weight were stored."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(stored: MappedTensor) -> "PartForm":
        return PartForm(stored.name, torch_dtype(stored), stored.array.shape)


class TensorScaleForm(NamedTuple):
    """A tensor scale itself is kept: one that divides may not come back from its reciprocal."""

    key: str
    stored: torch.Tensor
    factors: torch.Tensor
    """What it was loaded as."""


class PackedForm(NamedTuple):
    """How a packed weight was stored. It keeps no file mapped."""

    format: Format
    data: PartForm
    scale: PartForm
    tensor_scale: TensorScaleForm | None
    is_k_first: bool
    """Whether the data and the scales have their last two axes swapped."""

    @staticmethod
    def of(
        tensor: MXTensor[Array], parts: Sequence[MappedTensor], is_k_first: bool
    ) -> "PackedForm":
        data, scale = map(PartForm.of, parts[:2])
        tensor_scale = None
        if tensor.tensor_scale is not None:
            stored, factors = as_torch(parts[2]).clone(), torch.from_numpy(tensor.tensor_scale)
            tensor_scale = TensorScaleForm(parts[2].name, stored, factors)
        return PackedForm(tensor.format, data, scale, tensor_scale, is_k_first)


@dataclass
class Origin:
    settings: Settings = field(default_factory=dict)
    modelopt_file: Settings | None = None
    dtype: torch.dtype = torch.float32
    """To which the expanded weights were rounded."""
    places: dict[str, Place] = field(default_factory=dict)
    """Of each weight, by the key that it would have if it were dense."""
    packed: dict[str, PackedForm] = field(default_factory=dict)
    expanded: dict[str, Expanded] = field(default_factory=dict)
    rounded: dict[str, MappedTensor] = field(default_factory=dict)
    """The dense tensors that were given another dtype, though the caller asked for none."""
    passed_over: dict[str, MappedTensor] = field(default_factory=dict)
    """The tensors that the model has no use for. They stay mapped, and are read only to save."""

    def __deepcopy__(self, _: Any) -> "Origin":
        return self  # It never changes, and may hold gigabytes.


def _is_for_another_task(names: Names, stored: MappedTensor) -> bool:
    """Such as BERT's pooler: the model lacks its module, which lies outside the layers."""
    module = stored.name.rpartition(".")[0]
    if not module or re.match(IN_A_BLOCK, f"{module}.") or stored.array.itemsize == 1:
        return False
    return names.renamed(module, names.modules)[0] not in names.modules


def passed_over(names: Names, tensors: Mapping[str, MappedTensor]) -> dict[str, MappedTensor]:
    """Those that the model does without, and gives the same results."""
    return {
        key: stored
        for key, stored in tensors.items()
        if (
            names.is_optional(key)
            or _ACTIVATION_SCALE.fullmatch(key)
            or _is_for_another_task(names, stored)
        )
        and not any(map(names.place, {key, *weights_of(key), key.removesuffix("_scale_inv")}))
    }
