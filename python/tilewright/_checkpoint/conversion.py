"""Writes a checkpoint again with MXFP4 weights."""

import json
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tilewright._checkpoint.files import all_parts, file_size, read_json, visible_files
from tilewright._checkpoint.guessed_architecture import GuessedArchitecture, guessable_types
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.selection import Architecture, Packing, select
from tilewright._checkpoint.shards import INDEX, SINGLE, map_tensors
from tilewright._finite import gradient_report
from tilewright._formats import FORMATS
from tilewright._mx import Rounding, mx_dequantize, mx_quantize
from tilewright._types import Array

CONFIG = "config.json"
DEFAULT_ROUNDING: Rounding = "even"
"""Of a model's scales, as in compressed-tensors. The standard's "floor" clips more weights."""
PIECE = 1 << 19
"""Elements that are quantised at once."""

# Configs, tokenizers, chat templates, a model's own code, its licence and its adapter.
_COMPANIONS = ["*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.codes", "*.tiktoken"]
_COMPANIONS += ["*.jinja", "*.py", "*.md", "licen[cs]e*", "notice*", "adapter_model.*"]
_TEMPLATES = "additional_chat_templates"


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    """[N, K], or [E, N, K] for fused experts."""
    transposed: bool
    error: float
    """The norm of what rounding changed, over the weight's."""


def _read_config(file: Path) -> dict[str, Any]:
    config = read_json(file)
    for part in (config, *config.values()):
        if isinstance(part, dict) and part.get("quantization_config"):
            raise ValueError(f"{file}: is quantised already: it has a quantization_config")
    return config


def _companions(folder: Path) -> list[Path]:
    files = [
        file
        for file in visible_files(folder, "")
        if any(fnmatchcase(file.name.lower(), pattern) for pattern in _COMPANIONS)
        and not fnmatchcase(file.name.lower(), "*.index*.json")  # it lists the old weights
        and file.name != CONFIG
    ]
    if (folder / _TEMPLATES).is_dir():
        files += visible_files(folder / _TEMPLATES, ".jinja")
    return files


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _architecture(
    tensors: Mapping[str, MappedTensor], file: Path, config: dict[str, Any]
) -> Architecture:
    """transformers is asked only about a model whose names are not known to tell enough."""
    kind = config.get("model_type")
    if not isinstance(kind, str):
        return GuessedArchitecture(tensors, None, is_sure=True)
    guessed = GuessedArchitecture(tensors, kind, is_sure=True)
    is_guessable = kind in guessable_types()
    if is_guessable and not guessed.has_unknown_experts:
        return guessed
    try:
        from tilewright.torch._models.built_architecture import built_architecture

        return built_architecture(file, guessed)
    except (ImportError, ValueError):
        # A model that brings its own code has its layers under their stored names.
        return GuessedArchitecture(tensors, kind, is_sure=is_guessable or "auto_map" in config)


def _quantize(
    packing: Packing, rounding: Rounding, add_bytes: Callable[[int], None]
) -> tuple[dict[str, Array], float]:
    """Returns what to store, and the error."""
    format, weight = FORMATS[packing.layout.format], packing.rows
    *stack, n, k = weight.shape
    data = np.empty((*stack, n, format.data_bytes(k)), np.uint8)
    scale = np.empty((*stack, n, format.block_count(k)), np.uint8)
    norm = change = 0.0
    step = max(1, PIECE // k)
    for *matrix, piece in np.ndindex(*stack, math.ceil(n / step)):
        rows = (*matrix, slice(piece * step, (piece + 1) * step))
        with np.errstate(over="ignore", invalid="ignore"):  # Both are reported below.
            values = weight[rows].astype(np.float32, order="C")
            packed = mx_quantize(values, format.name, scale_rounding=rounding)
            difference = mx_dequantize(packed) - values
        data[rows], scale[rows] = packed.data, packed.scale
        norm = math.hypot(norm, gradient_report([values]).norm)
        change = math.hypot(change, gradient_report([difference]).norm)
        if not math.isfinite(change):
            raise ValueError(
                f"{packing.stored.file}: {packing.stored} holds NaN, Inf or a value too large for "
                "MXFP4, which would spoil its whole block; `tilewright scan` finds NaN and Inf"
            )
        add_bytes(weight[rows].nbytes)
    return packing.layout.dealt_out(packing.keys, data, scale), change / norm if norm else 0.0


class Conversion:
    """Making one reads and checks all but the weights' values, and writes nothing."""

    def __init__(self, source: Path, keep: Sequence[str]) -> None:
        tensors = map_tensors(source)
        if not source.is_dir() and len(all_parts(source)) > 1:
            raise ValueError(f"{source}: is one shard of a checkpoint; name its folder")
        self.shards: dict[Path, list[MappedTensor]] = {}
        for tensor in tensors.values():
            self.shards.setdefault(tensor.file, []).append(tensor)

        # Without a config, a lone file's neighbours need have nothing to do with it.
        self.folder = source if source.is_dir() else source.parent
        has_config = self.folder / CONFIG in visible_files(self.folder, CONFIG)
        self._config = _read_config(self.folder / CONFIG) if has_config else {}
        self.companions = _companions(self.folder) if has_config or source.is_dir() else []
        for file in self.companions:
            file_size(file)
        self.inputs = [*self.shards, *self.companions, *[self.folder / CONFIG] * has_config]

        self.architecture = _architecture(tensors, self.folder / CONFIG, self._config)
        self.selection = select(tensors, self.architecture, keep)
        if not self.selection.packed:
            reasons = ", ".join(dict.fromkeys(self.selection.kept.values())) or "no matrices"
            raise ValueError(f"{source}: holds no linear layer's weight to quantise ({reasons})")
        for name, packing in self.selection.packed.items():
            for key in (key for weight in packing.keys for key in packing.layout.keys(weight)):
                if taken := tensors.get(key):
                    raise ValueError(f"{taken.file}: {taken} has a name that {name!r} needs")
        self.settings = self.architecture.settings(self.selection)

    def _write_shard(
        self,
        tensors: list[MappedTensor],
        file: Path,
        rounding: Rounding,
        add_bytes: Callable[[int], None],
    ) -> tuple[dict[str, int], list[LayerReport]]:
        """Returns the size of each tensor written, and the errors."""
        arrays: dict[str, Array] = {}
        errors = []
        for tensor in tensors:
            if packing := self.selection.packed.get(tensor.name):
                parts, error = _quantize(packing, rounding, add_bytes)
                arrays |= parts
                shape = packing.rows.shape
                errors.append(LayerReport(tensor.name, shape, packing.transposed, error))
            else:
                arrays[tensor.name] = tensor.array
                add_bytes(tensor.array.nbytes)
        try:
            safetensors.numpy.save_file(arrays, file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        shutil.copymode(file.with_name(CONFIG), file)  # the library ignores the umask
        return {name: array.nbytes for name, array in arrays.items()}, errors

    def write(
        self,
        folder: Path,
        rounding: Rounding,
        next_file: Callable[[str], None],
        add_bytes: Callable[[int], None],
    ) -> list[LayerReport]:
        """One shard for each of the source's. Only its packed weights are held in memory."""
        _write_json(folder / CONFIG, self._config | {"quantization_config": self.settings})
        for file in self.companions:
            copy = folder / file.relative_to(self.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)

        count, total_size = len(self.shards), 0
        weight_map: dict[str, str] = {}
        errors: list[LayerReport] = []
        for number, (source, tensors) in enumerate(self.shards.items(), 1):
            next_file(source.name)
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else SINGLE
            sizes, found = self._write_shard(tensors, folder / name, rounding, add_bytes)
            weight_map |= dict.fromkeys(sizes, name)
            total_size += sum(sizes.values())
            errors += found
        if count > 1:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            _write_json(folder / INDEX, index)
        return errors
