"""Runs transformers' `save_pretrained` so that it replaces a checkpoint in one step, or not at all.

By itself, it deletes the old shards before it writes the new ones. It also leaves a single file
beside new shards, where loaders prefer it, and an index beside a new single file.
"""

import inspect
import itertools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilewright._checkpoint.staging import duplicate, staged_files

_SHARD = re.compile(r"(.*?)(\.safetensors)?-[0-9]{5}-of-[0-9]{5}\.safetensors")


def _stem(file: Path) -> str:
    """The same for a single file and for its shards, and another for each variant or adapter."""
    return shard[1] if (shard := _SHARD.fullmatch(file.name)) else file.stem


def _old_shards(folder: Path, new: Path) -> list[str]:
    stems = set(map(_stem, new.glob("*.safetensors")))
    return [f.name for f in folder.iterdir() if _SHARD.fullmatch(f.name) and _stem(f) in stems]


def _other_form(folder: Path, new: Path, variant: str | None) -> Path | None:
    """The old single file if the new checkpoint has an index, or the reverse."""
    infix = "" if variant is None else f".{variant}"
    forms = f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"
    for written, other in (forms, forms[::-1]):
        if (new / written).exists() and (folder / other).exists():
            return folder / other
    return None


def _backup_name(file: Path) -> str:
    endings = itertools.chain([".old"], (f".old{number}" for number in itertools.count(2)))
    names = (file.name + ending for ending in endings)
    return next(name for name in names if not os.path.lexists(file.with_name(name)))


def save_staged(
    model: Any,
    save: Callable[..., Any],
    save_directory: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`save` is the model's own method, and the arguments after it are that method's."""
    given = inspect.signature(save).bind(save_directory, *args, **kwargs).arguments | kwargs
    if not getattr(model, "should_save_on_this_rank", bool)(given.get("is_main_process", True)):
        return save(save_directory, *args, **kwargs)  # which writes nothing
    folder = Path(save_directory)
    if given.get("push_to_hub"):  # transformers would name the repository after the staged folder
        kwargs.setdefault("repo_id", folder.name)

    with staged_files(folder) as staged:
        result = save(os.fspath(staged.folder), *args, **kwargs)
        staged.outdated += _old_shards(folder, staged.folder)
        if other := _other_form(folder, staged.folder, given.get("variant")):
            backup = _backup_name(other)
            duplicate(other, staged.folder / backup)
            staged.outdated.append(other.name)
    if other:
        warnings.warn(
            f"save_pretrained: {other} belongs to an earlier checkpoint, so it is now {backup}; "
            "delete it if you do not need it",
            stacklevel=3,
        )
    return result
