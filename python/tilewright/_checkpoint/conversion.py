"""Writes a checkpoint again in compressed-tensors' MXFP4 layout."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tilewright._checkpoint.files import all_parts, file_size, read_json, visible_files
from tilewright._checkpoint.layouts import BLOCK
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.selection import Layer, select
from tilewright._checkpoint.shards import INDEX, SINGLE, map_tensors
from tilewright._finite import gradient_report
from tilewright._mx import Rounding, mx_dequantize, mx_quantize
from tilewright._types import Array

CONFIG = "config.json"
FORMAT = "mxfp4-pack-quantized"
DEFAULT_ROUNDING: Rounding = "even"
"""Of a model's scales, as in compressed-tensors. The standard's "floor" clips more weights."""
PIECE = 1 << 19
"""Elements that are quantised at once."""

# Configs, tokenizers, chat templates, a model's own code, and its licence.
_COMPANIONS = ["*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.codes", "*.tiktoken"]
_COMPANIONS += ["*.jinja", "*.py", "*.md", "licen[cs]e*", "notice*"]
_TEMPLATES = "additional_chat_templates"


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    """[N, K]."""
    transposed: bool
    error: float
    """The norm of what rounding changed, over the weight's."""


def quantization_config(ignore: list[str]) -> dict[str, Any]:
    """compressed-tensors' MXFP4A16 scheme, for all linear layers but those in `ignore`."""
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "group",
        "group_size": BLOCK,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.uint8",
    }
    return {
        "quant_method": "compressed-tensors",
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": FORMAT, "weights": weights}},
        "ignore": ignore,
    }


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


def _quantize(
    layer: Layer, rounding: Rounding, add_bytes: Callable[[int], None]
) -> tuple[Array, Array, float]:
    n, k = layer.rows.shape
    data, scale = np.empty((n, k // 2), np.uint8), np.empty((n, k // BLOCK), np.uint8)
    norm = change = 0.0
    step = max(1, PIECE // k)
    for start in range(0, n, step):
        rows = slice(start, start + step)
        with np.errstate(over="ignore", invalid="ignore"):  # both are reported below
            values = layer.rows[rows].astype(np.float32, order="C")
            packed = mx_quantize(values, "e2m1", scale_rounding=rounding)
            difference = mx_dequantize(packed) - values
        data[rows], scale[rows] = packed.data, packed.scale
        norm = math.hypot(norm, gradient_report([values]).norm)
        change = math.hypot(change, gradient_report([difference]).norm)
        if not math.isfinite(change):
            raise ValueError(
                f"{layer.stored.file}: {layer.stored} holds NaN, Inf or a value too large for "
                "MXFP4, which would spoil its whole block; `tilewright scan` finds NaN and Inf"
            )
        add_bytes(layer.rows[rows].nbytes)
    return data, scale, change / norm if norm else 0.0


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

        self.selection = select(tensors, self._config.get("model_type"), keep)
        if not self.selection.layers:
            reasons = ", ".join(dict.fromkeys(self.selection.kept.values())) or "no matrices"
            raise ValueError(f"{source}: holds no linear layer's weight to quantise ({reasons})")
        for name in self.selection.layers:
            if taken := tensors.get(f"{name}_packed") or tensors.get(f"{name}_scale"):
                raise ValueError(f"{taken.file}: {taken} has a name that {name!r} needs")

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
            if layer := self.selection.layers.get(tensor.name):
                data, scale, error = _quantize(layer, rounding, add_bytes)
                arrays |= {f"{tensor.name}_packed": data, f"{tensor.name}_scale": scale}
                errors.append(LayerReport(tensor.name, layer.rows.shape, layer.transposed, error))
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
        quantization = {"quantization_config": quantization_config(self.selection.ignore)}
        _write_json(folder / CONFIG, self._config | quantization)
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
