"""What we must know of the `quantization_config` that a checkpoint comes with."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright._checkpoint.settings import EARLIER, METHOD, Settings

# The last is in checkpoints that tilewright 0.1.0 saved.
_METHODS = (METHOD, "mxfp4", "fp8", "quark", "tilewright")
_ACTIVATIONS = {
    *("input_activations", "output_activations", "kv_cache_scheme"),  # compressed-tensors
    *("input_tensors", "output_tensors", "kv_cache_quant_config"),  # Quark
    "activation_scheme",  # DeepSeek and MiMo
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


def require_runnable(file: Path, settings: Any) -> None:
    if not isinstance(settings, dict):
        raise ValueError(f"{file}: quantization_config must be a JSON object")
    if settings and (method := settings.get("quant_method")) not in _METHODS:
        raise ValueError(
            f"{file}: the model is quantised with {method!r}, whose layouts we do not load"
        )
    if _rotates(settings):
        raise ValueError(f"{file}: its quantization_config rotates activations, which we cannot do")


def activation_settings(settings: Settings) -> list[str]:
    """The names of those that ask for quantised activations."""
    return sorted({key for part in _objects(settings) for key in _ACTIVATIONS if part.get(key)})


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
