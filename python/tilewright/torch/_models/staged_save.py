"""Replaces a checkpoint in a folder in one step, or not at all.

By itself, transformers deletes the old shards before it writes the new ones. It also leaves a
single file beside new shards, where loaders prefer it, and an index beside a new single file.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilewright._checkpoint.staging import staged_files

_SHARD = re.compile(r"(.*?)(\.safetensors)?-[0-9]{5,}-of-[0-9]{5,}\.safetensors")


def _stem(file: Path) -> str:
    """The same for a single file and for its shards, and another for each variant or adapter."""
    return shard[1] if (shard := _SHARD.fullmatch(file.name)) else file.stem


def _old_shards(folder: Path, new: Path) -> list[str]:
    stems = set(map(_stem, new.glob("*.safetensors")))
    return [f.name for f in folder.iterdir() if _SHARD.fullmatch(f.name) and _stem(f) in stems]


def _other_form(folder: Path, new: Path, variant: str | None) -> list[str]:
    """The old single file if the new checkpoint has an index, or the reverse."""
    infix = "" if variant is None else f".{variant}"
    forms = f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"
    pairs = (forms, forms[::-1])
    return [old for written, old in pairs if (new / written).exists() and (folder / old).exists()]


@contextmanager
def staged_checkpoint(folder: Path, variant: str | None) -> Iterator[Path]:
    """Yields an empty folder. If the block ends well, what it has saved there replaces the old."""
    with staged_files(folder) as staged:
        yield staged.folder
        staged.outdated += _old_shards(folder, staged.folder)
        staged.outdated += _other_form(folder, staged.folder, variant)
