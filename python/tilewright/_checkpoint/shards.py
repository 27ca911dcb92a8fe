"""Which safetensors files make up a checkpoint."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Literal

from tilewright._checkpoint.files import all_parts, missing, read_json, visible_files
from tilewright._checkpoint.safetensors_file import MappedTensor, map_file

SINGLE = "model.safetensors"
INDEX_ENDING = ".safetensors.index.json"
INDEX = "model" + INDEX_ENDING


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX_ENDING)


def read_index(path: Path) -> dict[str, Path]:
    """Maps each tensor's name to its shard, whether or not that file exists."""
    listed = read_json(path).get("weight_map")
    if not (listed and isinstance(listed, dict) and all(type(s) is str for s in listed.values())):
        raise ValueError(f"{path}: expected JSON with a weight_map of file names")
    shards = {name: path.parent / name for name in listed.values()}
    for name in shards:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts or "\0" in name:
            raise ValueError(f"{path}: expected shards inside its folder, got {name!r}")
    return {tensor: shards[name] for tensor, name in listed.items()}


def _warn_of_hidden_shards(folder: Path) -> None:
    """Warns if the folder holds a sharded checkpoint that its single file hides.

    There is no warning if the index lists only the single file, or if its shards are gone.
    """
    try:
        shards = {*read_index(folder / INDEX).values()} - {folder / SINGLE}
    except (OSError, ValueError):
        return
    if any(map(os.path.exists, shards)):
        warnings.warn(
            f"{folder}: holds two checkpoints; reading {SINGLE}, which may be the older, and not "
            f"the shards of {INDEX}; move one of these two files away",
            stacklevel=1,
        )


def _index_or_files(path: Path) -> list[Path]:
    """Returns the index or the files that `path` stands for.

    In a folder, model.safetensors comes first and then its index, as in transformers.
    """
    if not path.is_dir():
        return [path]
    files, indexes = visible_files(path, ".safetensors"), visible_files(path, INDEX_ENDING)
    if path / SINGLE in files:
        _warn_of_hidden_shards(path)
        return [path / SINGLE]
    if path / INDEX in indexes:
        return [path / INDEX]
    if len(indexes) > 1:
        raise ValueError(f"{path}: holds both {indexes[0].name} and {indexes[1].name}; name one")
    if indexes:
        return indexes
    if not files:
        raise ValueError(f"{path}: expected .safetensors files in this folder itself, got none")
    for file in files:
        all_parts(file)
    return files


def _by_name(stored: Iterable[MappedTensor]) -> dict[str, MappedTensor]:
    tensors: dict[str, MappedTensor] = {}
    for tensor in stored:
        if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
            raise ValueError(
                f"{tensor.file}: {tensor.name!r} is in {first.file.name} too, and no index says "
                "which counts; keep one checkpoint in a folder, or name one file"
            )
    return tensors


def _map_indexed(index: Path, mode: Literal["r", "c"]) -> dict[str, MappedTensor]:
    listed = read_index(index)
    shards = {shard: name for name, shard in listed.items()}
    for shard, name in shards.items():
        if not shard.exists():
            raise missing(shard, f", where {index.name} puts {name!r}")
    tensors = _by_name(
        tensor
        for shard in sorted(shards)
        for tensor in map_file(shard, mode)
        if listed.get(tensor.name, shard) == shard
    )
    for name, shard in listed.items():
        if name not in tensors:
            raise ValueError(f"{shard}: lacks {name!r}, which {index.name} puts there")
    return tensors


def map_tensors(path: Path, mode: Literal["r", "c"] = "r") -> dict[str, MappedTensor]:
    """Every tensor of a safetensors file, an index or a folder, in stored order. None is read.

    With mode "c" the arrays are writable, as PyTorch wants, and a write never reaches the file.
    """
    files = _index_or_files(path)
    if is_index(files[0]):
        return _map_indexed(files[0], mode)
    return _by_name(tensor for file in files for tensor in map_file(file, mode))
