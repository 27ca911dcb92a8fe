"""Writes a checkpoint again with packed weights."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.numpy

from tilewright._checkpoint import pieces
from tilewright._checkpoint.companions import CONFIG, companions
from tilewright._checkpoint.files import all_parts, file_size, read_json, visible_files
from tilewright._checkpoint.guessed_architecture import GuessedArchitecture
from tilewright._checkpoint.layouts import COMPRESSED_LAYOUTS, GPT_OSS, Layout, title
from tilewright._checkpoint.rule import fused_group, reason_too_ragged, rounding_for
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.selection import Architecture, Packing, select
from tilewright._checkpoint.settings import Settings
from tilewright._checkpoint.shards import INDEX, SINGLE, map_tensors
from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor, Rounding, select_rows
from tilewright._rounding import round_weight
from tilewright._types import Array

Ready: TypeAlias = Mapping[str, MXTensor[Any]]


@dataclass(frozen=True)
class LayerReport:
    name: str
    """The stored weight's key."""
    shape: tuple[int, ...]
    """[N, K], or [E, N, K] for fused experts."""
    transposed: bool
    format: Format
    error: float
    """The norm of what rounding changed, over the weight's."""


@dataclass(frozen=True)
class Written:
    layers: list[LayerReport]
    settings: Settings
    nbytes: int
    """Of the shards."""


@dataclass(frozen=True)
class _Job:
    """The state of one call of `Conversion.write`."""

    rounding: Rounding | None
    ready: Ready
    formats: dict[str, Format]
    add_bytes: Callable[[int], None]
    schemes: dict[str, object] = field(default_factory=dict)
    """The format and the tensor scale of each group that has been begun."""


def _read_config(file: Path) -> dict[str, Any]:
    config = read_json(file)
    for part in (config, *config.values()):
        if isinstance(part, dict) and part.get("quantization_config"):
            raise ValueError(f"{file}: is quantised already: it has a quantization_config")
    return config


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _architecture(guessed: GuessedArchitecture, file: Path, embeddings: bool) -> Architecture:
    """transformers is asked only about a model whose names are not known to tell enough."""
    if guessed.names_tell_enough(embeddings):
        return guessed
    try:
        from tilewright.torch._models.built_architecture import built_architecture

        return built_architecture(file, guessed)
    except (ImportError, ValueError):
        return guessed


def _group_of(key: str) -> str:
    return fused_group(key.removesuffix(".weight"))


class Conversion:
    """Making one chooses the weights to pack and checks all but their values. It writes nothing.

    A packed weight goes by its *key*: the one that it would have in the new checkpoint if it were
    dense, such as `model.layers.0.mlp.experts.3.up_proj.weight`. A tied pair has the embedding's.
    """

    def __init__(
        self,
        source: Path,
        keep: Sequence[str] = (),
        format: Format = "e2m1",
        embeddings: bool = False,
    ) -> None:
        self._tensors = tensors = map_tensors(source)
        if not source.is_dir() and len(all_parts(source)) > 1:
            raise ValueError(f"{source}: is one shard of a checkpoint; name its folder")

        # Without a config, a lone file's neighbours need have nothing to do with it.
        self.folder = source if source.is_dir() else source.parent
        has_config = self.folder / CONFIG in visible_files(self.folder, CONFIG)
        self._config = _read_config(self.folder / CONFIG) if has_config else {}
        self.companions = companions(self.folder) if has_config or source.is_dir() else []
        for file in self.companions:
            file_size(file)
        files = dict.fromkeys(tensor.file for tensor in tensors.values())
        self.inputs = [*files, *self.companions, *[self.folder / CONFIG] * has_config]
        self.input_bytes = sum(map(file_size, files))

        guessed = GuessedArchitecture(tensors, self._config, format)
        self.architecture = _architecture(guessed, self.folder / CONFIG, embeddings)
        self.selection = select(tensors, self.architecture, keep, format, embeddings)
        if not self.selection.packed:
            reasons = ", ".join(dict.fromkeys(self.selection.kept.values())) or "no matrices"
            raise ValueError(f"{source}: holds no linear layer's weight to quantise ({reasons})")
        self.shards: dict[Path, list[MappedTensor]] = {}
        """What to write from each of the source's files. One that has only a tied copy is gone."""
        for name, tensor in tensors.items():
            if name not in self.selection.tied:
                self.shards.setdefault(tensor.file, []).append(tensor)

        self.formats = self.selection.formats()
        """Every key, in stored order, with the format that it gets unless it comes ready."""
        self._sources = {
            key: (packing, place)
            for packing in self.selection.packed.values()
            for place, key in enumerate(packing.keys)
        }
        self._groups: dict[str, list[str]] = defaultdict(list)
        for key in self.formats:
            self._groups[_group_of(key)].append(key)
        self._largest: dict[str, float] = {}
        self._require_free_names(self.formats)

    def rows(self, key: str) -> Array:
        """A read-only view of the source's [N, K] weight. For gpt-oss's experts it is [E, N, K]."""
        packing, place = self._sources[key]
        return packing.rows_of(place)

    def group(self, key: str) -> list[str]:
        """The keys that must share this one's format and tensor scale, with itself among them."""
        return self._groups[_group_of(key)]

    def largest(self, key: str) -> float:
        """The largest magnitude in the key's group, from which NVFP4's tensor scale follows."""
        if (label := _group_of(key)) not in self._largest:
            self._largest[label] = max(pieces.largest_in(self.rows(k)) for k in self.group(key))
        return self._largest[label]

    def _layout(self, key: str, format: Format) -> Layout:
        layouts = {GPT_OSS.format: GPT_OSS} if self.selection.is_gpt_oss else COMPRESSED_LAYOUTS
        if format not in layouts:
            raise ValueError(f"{key!r} cannot be stored in {format}: its layout has no such format")
        return layouts[format]

    def _require_free_names(self, formats: Mapping[str, Format]) -> None:
        for key, format in formats.items():
            own = self._sources[key][0].stored
            for part in self._layout(key, format).keys(key):
                if (taken := self._tensors.get(part, own)) is not own:
                    raise ValueError(f"{taken.file}: {taken} has a name that {own.name!r} needs")

    def _formats_with(self, ready: Ready) -> dict[str, Format]:
        formats = dict(self.formats)
        for key, weight in ready.items():
            if key not in formats:
                raise ValueError(f"{key!r} is not among the weights to pack")
            if weight.shape != (shape := self.rows(key).shape):
                raise ValueError(f"{key!r} must have the shape {shape}, got {weight.shape}")
            if reason := reason_too_ragged([weight.k], weight.format):
                raise ValueError(f"{key!r} cannot be stored in {title(weight.format)}: {reason}")
            formats[key] = weight.format
        self._require_free_names(formats)
        return formats

    def _rounder(self, key: str, job: _Job) -> pieces.Rounder:
        if (weight := job.ready.get(key)) is not None:
            return lambda index, _: select_rows(weight, index)
        format = job.formats[key]
        is_table = self._sources[key][0].stored.name in self.selection.tables
        rounding = rounding_for(format, None if is_table else job.rounding)
        largest = self.largest(key) if FORMATS[format].has_tensor_scale else None
        return lambda _, values: round_weight(values, format, rounding, largest=largest)

    def _pack(self, packing: Packing, job: _Job) -> tuple[dict[str, Array], LayerReport]:
        stored = packing.stored
        arrays: dict[str, Array] = {}
        norm = change = 0.0
        for key in packing.keys:
            format = job.formats[key]
            result = pieces.rounded(self.rows(key), format, self._rounder(key, job), job.add_bytes)
            norm, change = math.hypot(norm, result.norm), math.hypot(change, result.change)
            if not math.isfinite(change):
                raise ValueError(
                    f"{stored.file}: {stored} holds NaN, Inf or a value too large for "
                    f"{title(format)}, which would spoil its whole block; "
                    "`tilewright scan` finds NaN and Inf"
                )
            weight, layout = result.weight, self._layout(key, format)
            scheme = format, None if weight.tensor_scale is None else weight.tensor_scale[0]
            if job.schemes.setdefault(_group_of(key), scheme) != scheme:
                fused = " and ".join(map(repr, self.group(key)))
                raise ValueError(f"{fused} must share their format and tensor scale")
            arrays |= layout.dealt_out([key], weight.data, weight.scale, weight.tensor_scale)
        shape, error = packing.rows.shape, change / norm if norm else 0.0
        return arrays, LayerReport(stored.name, shape, packing.transposed, format, error)

    def _write_shard(
        self, tensors: list[MappedTensor], file: Path, job: _Job
    ) -> tuple[dict[str, int], list[LayerReport]]:
        """Returns the size of each tensor written, and the errors."""
        arrays: dict[str, Array] = {}
        layers = []
        for tensor in tensors:
            if packing := self.selection.packed.get(tensor.name):
                parts, layer = self._pack(packing, job)
                arrays |= parts
                layers.append(layer)
            else:
                arrays[tensor.name] = tensor.array
                job.add_bytes(tensor.array.nbytes)
        try:
            safetensors.numpy.save_file(arrays, file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        shutil.copymode(file.with_name(CONFIG), file)  # the library ignores the umask
        return {name: array.nbytes for name, array in arrays.items()}, layers

    def write(
        self,
        folder: Path,
        rounding: Rounding | None = None,
        next_file: Callable[[str], None] = lambda _: None,
        add_bytes: Callable[[int], None] = lambda _: None,
        ready: Ready | None = None,
    ) -> Written:
        """Writes one shard for each of the source's. Only its packed weights are held in memory.

        Args:
            folder: It must exist and be empty.
            rounding: Of the layers' block scales, as for `rounding_for`.
            next_file: Hears the name of each of the source's shards as its turn comes.
            add_bytes: Hears how many more of the source's bytes are done.
            ready: Weights that are packed already, by key, as uint8 on the CPU. Their formats may
                differ, except within a `group` or among a layer's experts. The rest are rounded.
        """
        ready = ready or {}
        job = _Job(rounding, ready, self._formats_with(ready), add_bytes)
        settings = self.architecture.settings(self.selection, job.formats)
        _write_json(folder / CONFIG, self._config | {"quantization_config": settings})
        for file in self.companions:
            copy = folder / file.relative_to(self.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)

        count, total_size = len(self.shards), 0
        weight_map: dict[str, str] = {}
        layers: list[LayerReport] = []
        for number, (source, tensors) in enumerate(self.shards.items(), 1):
            next_file(source.name)
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else SINGLE
            sizes, found = self._write_shard(tensors, folder / name, job)
            weight_map |= dict.fromkeys(sizes, name)
            total_size += sum(sizes.values())
            layers += found
        if count > 1:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            _write_json(folder / INDEX, index)
        nbytes = sum((folder / name).stat().st_size for name in set(weight_map.values()))
        return Written(layers, settings, nbytes)
