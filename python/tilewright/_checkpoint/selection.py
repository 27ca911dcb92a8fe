"""Chooses the weights of a checkpoint to pack, and the names that they get."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from tilewright._checkpoint.layouts import COMPRESSED_TENSORS, GPT_OSS, TENSOR_SCALE_ENDINGS, Layout
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.settings import Settings
from tilewright._types import Array

_WIDE_FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Packing:
    """How one stored weight is written."""

    stored: MappedTensor
    keys: tuple[str, ...]
    """Its rows are dealt out evenly to these weights. Only fused experts have more than one."""
    transposed: bool = False
    """Whether it is stored as [..., K, N]."""
    layout: Layout = COMPRESSED_TENSORS

    @property
    def rows(self) -> Array:
        """[N, K], or [E, N, K] for fused experts."""
        return self.stored.array.swapaxes(-1, -2) if self.transposed else self.stored.array


@dataclass
class Selection:
    packed: dict[str, Packing] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    """Why each other weight of two or more axes stays as it is."""

    def packed_keys(self) -> list[str]:
        return [key for packing in self.packed.values() for key in packing.keys]

    def is_gpt_oss(self) -> bool:
        return any(packing.layout is GPT_OSS for packing in self.packed.values())

    def keep(self, names: Iterable[str], reason: str) -> None:
        for name in list(names):
            del self.packed[name]
            self.kept[name] = reason


class Architecture(Protocol):
    """What is known of the model that a checkpoint belongs to."""

    def packing(self, tensor: MappedTensor) -> Packing | str:
        """How to pack a weight of two or more axes, or the reason to keep it."""

    def experts_of(self, key: str) -> str | None:
        """The module of experts that this weight is part of."""

    def settings(self, selection: Selection) -> Settings: ...


def _require_unquantised(tensor: MappedTensor) -> None:
    is_weight = re.search(r"(weight|weight_packed|[._]blocks)$", tensor.name)
    is_narrow = is_weight and tensor.dtype not in _WIDE_FLOATS and tensor.array.ndim >= 2
    is_tensor_scale = tensor.name.endswith(TENSOR_SCALE_ENDINGS)
    if is_narrow or is_tensor_scale or tensor.dtype.startswith(("F4", "F6_")):
        raise ValueError(f"{tensor.file}: is quantised already: it holds {tensor}")


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    """The pattern stands for any run of whole parts of a name."""
    if not (found := [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]):
        raise ValueError(f"--keep must name modules or weights of the checkpoint, got {pattern!r}")
    return found


def _fit_the_layout(selection: Selection, architecture: Architecture) -> None:
    # Loaders fuse a layer's experts, so all are packed or none.
    mixed = set(map(architecture.experts_of, selection.kept)) - {None}
    alike = (name for name in selection.packed if architecture.experts_of(name) in mixed)
    selection.keep(alike, "like the other experts")
    if selection.is_gpt_oss():
        others = (name for name, how in selection.packed.items() if how.layout is not GPT_OSS)
        selection.keep(others, "gpt-oss's layout packs only experts")


def select(
    tensors: Mapping[str, MappedTensor], architecture: Architecture, keep: Sequence[str]
) -> Selection:
    """`keep` holds shell patterns for further modules that stay."""
    for tensor in tensors.values():
        _require_unquantised(tensor)
    weights = {n: t for n, t in tensors.items() if t.dtype in _WIDE_FLOATS and t.array.ndim >= 2}
    asked = {name for pattern in keep for name in _matching(weights, pattern)}
    selection = Selection()
    for name, tensor in weights.items():
        verdict = "--keep" if name in asked else architecture.packing(tensor)
        if isinstance(verdict, str):
            selection.kept[name] = verdict
        else:
            selection.packed[name] = verdict
    _fit_the_layout(selection, architecture)
    return selection
