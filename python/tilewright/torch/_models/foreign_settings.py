"""What we must know of the `quantization_config` that a checkpoint comes with."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright._checkpoint.files import read_json
from tilewright._checkpoint.settings import EARLIER, METHOD, Settings

OUR_METHOD = "tilewright"
"""It selects our quantiser in memory. Only tilewright 0.1.0 wrote it into checkpoints."""
MODELOPT_FILE = "hf_quant_config.json"
"""ModelOpt writes its settings there, and only its later releases into config.json too."""

_MODELOPT = ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")
_METHODS = (METHOD, "mxfp4", "fp8", "quark", *_MODELOPT, OUR_METHOD)
_ACTIVATIONS = {
    *("input_activations", "output_activations", "kv_cache_scheme"),  # compressed-tensors
    *("input_tensors", "output_tensors", "kv_cache_quant_config"),  # Quark
    "activation_scheme",  # DeepSeek and MiMo
    "kv_cache_quant_algo",  # ModelOpt
}
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """All JSON objects in it, at any depth, that are in force."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += (inner for key, inner in value.items() if key != EARLIER)
        elif isinstance(value, list):
            waiting += value


def _rotates(settings: Settings) -> bool:
    """Quark folds a rotation into the weights only if every online one is switched off."""
    return bool(settings.get("transform_config")) or any(
        algorithm.get("name") in ("rotation", "quarot")
        and any(algorithm.get(online, True) for online in _ONLINE_ROTATIONS)
        for algorithm in _objects(settings.get("algo_config"))
    )


def modelopt_file(folder: Path, settings: Settings) -> Settings | None:
    """Its content, unless config.json's settings say that another library wrote the checkpoint."""
    file = folder / MODELOPT_FILE
    is_modelopt = settings.get("quant_method", _MODELOPT[0]) in _MODELOPT
    return read_json(file) if is_modelopt and file.exists() else None


def with_modelopt_file(folder: Path, settings: Any) -> Any:
    """Completes config.json's settings, in a form that vLLM reads there too."""
    if not isinstance(settings, dict) or "quant_method" in settings:
        return settings
    content = modelopt_file(folder, settings)
    return settings if content is None else (settings or content) | {"quant_method": _MODELOPT[0]}


def require_runnable(file: Path, settings: Any) -> None:
    if not isinstance(settings, dict):
        raise ValueError(f"{file}: quantization_config must be a JSON object")
    if settings and (method := settings.get("quant_method")) not in _METHODS:
        raise ValueError(
            f"{file}: the model is quantised with {method!r}, whose layouts we do not load"
        )
    if _rotates(settings):
        raise ValueError(f"{file}: its quantization_config rotates activations, which we cannot do")


def _rounds_activations(algorithm: object) -> bool:
    """ModelOpt's names for the other kind are like W4A16_NVFP4. A mix names each layer's."""
    return isinstance(algorithm, str) and not re.search("A16|_WO$|MIXED_PRECISION", algorithm)


def activation_settings(settings: Settings) -> list[str]:
    """The names of those that ask for quantised activations."""
    parts = list(_objects(settings))
    names = {key for part in parts for key in _ACTIVATIONS if part.get(key)}
    names |= {"quant_algo" for part in parts if _rounds_activations(part.get("quant_algo"))}
    return sorted(names)


def fp8_tiles(file: Path, settings: Settings) -> list[tuple[int, int]]:
    """The rows and columns that share a scale, for each kind of FP8 weight that has tiles."""
    tiles = []
    for part in _objects(settings):
        for key in ("weight_block_size", "block_structure"):
            match tile := part.get(key):
                case [int(rows), int(columns)] if min(rows, columns) > 0:
                    tiles.append((rows, columns))
                case _ if tile is not None:
                    raise ValueError(f"{file}: {key} must be two sizes above 0, got {tile!r}")
        if isinstance(group := part.get("group_size"), int) and group > 0:
            tiles.append((1, group))
    return tiles
