"""transformers leaves a single file in place when it saves shards, and an index when it saves a
single file. Loaders prefer the single file, even if it is the old one."""

import itertools
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def _versions(folder: Path) -> dict[str, tuple[int, ...]]:
    """Writing a file changes its version."""
    versions: dict[str, tuple[int, ...]] = {}
    for file in folder.glob("model.*"):
        with suppress(FileNotFoundError):
            status = file.stat()
            versions[file.name] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return versions


def _set_aside(file: Path) -> None:
    endings = itertools.chain([".old"], (f".old{number}" for number in itertools.count(2)))
    names = (file.with_name(file.name + ending) for ending in endings)
    free = next(name for name in names if not os.path.lexists(name))
    with suppress(FileNotFoundError):  # another rank was first
        file.rename(free)
        warnings.warn(
            f"save_pretrained: {file} belongs to an earlier checkpoint, so it is now {free.name}; "
            "delete it if you do not need it",
            stacklevel=4,
        )


def save_without_leftovers(
    save: Callable[..., Any], save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    folder = Path(save_directory)
    variant = "" if kwargs.get("variant") is None else f".{kwargs['variant']}"
    rivals = {f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"}
    before = _versions(folder)
    try:
        return save(save_directory, *args, **kwargs)
    finally:  # an upload can fail after the files are written
        after = _versions(folder)
        old = [name for name in rivals if after.get(name) == before.get(name)]
        if len(old) == 1 and rivals <= after.keys():
            _set_aside(folder / old[0])
