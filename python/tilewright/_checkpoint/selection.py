"""Chooses the weights of a checkpoint to pack, and the names that they get."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

import numpy as np

from tilewright._checkpoint.layouts import GPT_OSS, TENSOR_SCALE_ENDINGS, title
from tilewright._checkpoint.pieces import have_same_values
from tilewright._checkpoint.rule import EMBEDDING_FORMAT, reason_too_ragged
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.settings import Settings
from tilewright._formats import Format
from tilewright._types import Array

_WIDE_FLOATS = ("F64", "F32", "F16", "BF16")
_ONLY_EXPERTS = "gpt-oss's layout packs only experts"


@dataclass(frozen=True)
class Packing:
    """How one stored weight is written."""

    stored: MappedTensor
    keys: tuple[str, ...]
    """Its rows are dealt out evenly to these weights. Only fused experts have more than one."""
    transposed: bool = False
    """Whether it is stored as [..., K, N]."""
    is_gpt_oss: bool = False
    """Whether it gets gpt-oss's layout, which keeps experts fused, and not compressed-tensors'."""

    @property
    def rows(self) -> Array:
        """[N, K], or [E, N, K] for fused experts."""
        return self.stored.array.swapaxes(-1, -2) if self.transposed else self.stored.array

    def rows_of(self, place: int) -> Array:
        """A view of the rows that go to the key at this place."""
        if self.rows.ndim == 2 or self.is_gpt_oss:
            return self.rows
        parts = len(self.keys) // len(self.rows)
        expert, part = divmod(place, parts)
        run: Array = np.split(self.rows[expert], parts)[part]
        return run


@dataclass(frozen=True)
class Table:
    """A weight with a row for each token: the token embedding, the head, or both if tied."""

    key: str
    """The one to write it under. For a tied pair it is the embedding's."""
    stored: tuple[MappedTensor, ...]
    """All the checkpoint's tensors that the model ties together here, the embedding's first."""
    reason_to_keep: str | None = None


@dataclass
class Selection:
    format: Format
    """Of all that is packed, but for the tables."""
    packed: dict[str, Packing] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    """Those of the packed weights that are a token embedding or a head."""
    tied: dict[str, str] = field(default_factory=dict)
    """The copies of a packed table, which are not written, each with the key that is."""
    kept: dict[str, str] = field(default_factory=dict)
    """Why each other weight of two or more axes stays as it is."""
    is_gpt_oss: bool = False

    def formats(self) -> dict[str, Format]:
        """By the keys that the packed weights are written under."""
        return {
            key: EMBEDDING_FORMAT if name in self.tables else self.format
            for name, packing in self.packed.items()
            for key in packing.keys
        }

    def keep(self, names: Iterable[str], reason: str) -> None:
        for name in list(names):
            del self.packed[name]
            self.kept[name] = reason


class Architecture(Protocol):
    """What is known of the model that a checkpoint belongs to."""

    def packing(self, tensor: MappedTensor) -> Packing | str:
        """How to pack a weight of two or more axes, or the reason to keep it."""

    def tables(self) -> list[Table]:
        """The token embedding and the head, which `packing` keeps."""

    def experts_of(self, key: str) -> str | None:
        """The module of experts that this weight is part of."""

    def settings(self, selection: Selection, formats: Mapping[str, Format]) -> Settings:
        """`formats` has the keys of `selection.formats()`, with the formats that they end up in."""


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
    selection.is_gpt_oss = any(packing.is_gpt_oss for packing in selection.packed.values())
    if selection.is_gpt_oss:
        if selection.format != GPT_OSS.format:
            raise ValueError(
                f"gpt-oss's experts cannot be stored in {title(selection.format)}: they have "
                "biases, and the only layout with those is for MXFP4; use --format mxfp4"
            )
        others = (name for name, packing in selection.packed.items() if not packing.is_gpt_oss)
        selection.keep(others, _ONLY_EXPERTS)


def _add_table(selection: Selection, table: Table, asked: set[str]) -> None:
    first, *others = table.stored
    names = [tensor.name for tensor in table.stored]
    reason = "--keep" if asked.intersection(names) else table.reason_to_keep
    reason = reason or reason_too_ragged(first.array.shape[-1:], EMBEDDING_FORMAT)
    if reason or selection.is_gpt_oss:
        selection.kept |= dict.fromkeys(names, reason or _ONLY_EXPERTS)
        return
    selection.packed[first.name] = Packing(first, (table.key,))
    for tensor in others:
        if have_same_values(tensor.array, first.array):
            selection.tied[tensor.name] = table.key
        else:  # transformers does not tie these either, whatever the config says.
            selection.packed[tensor.name] = Packing(tensor, (tensor.name,))
    selection.tables += [name for name in names if name in selection.packed]
    for name in names:
        selection.kept.pop(name, None)


def select(
    tensors: Mapping[str, MappedTensor],
    architecture: Architecture,
    keep: Sequence[str],
    format: Format,
    embeddings: bool,
) -> Selection:
    """`keep` holds shell patterns for further modules that stay."""
    for tensor in tensors.values():
        _require_unquantised(tensor)
    weights = {n: t for n, t in tensors.items() if t.dtype in _WIDE_FLOATS and t.array.ndim >= 2}
    asked = {name for pattern in keep for name in _matching(weights, pattern)}
    selection = Selection(format)
    for name, tensor in weights.items():
        verdict = "--keep" if name in asked else architecture.packing(tensor)
        if isinstance(verdict, str):
            selection.kept[name] = verdict
        else:
            selection.packed[name] = verdict
    _fit_the_layout(selection, architecture)
    for table in architecture.tables() if embeddings else ():
        _add_table(selection, table, asked)
    return selection
