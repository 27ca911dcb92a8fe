"""Replaces a checkpoint in a folder in one step, or not at all.

By itself, transformers deletes the old shards before it writes the new ones. It also leaves a
single file beside new shards, where loaders prefer it, and an index beside a new single file.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilewright._checkpoint.files import read_json
from tilewright._checkpoint.staging import StagedFiles, staged_files
from tilewright.torch._models.foreign_settings import MODELOPT_FILE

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


def _old_settings(folder: Path, new: Path) -> list[str]:
    """ModelOpt's file would misdescribe a checkpoint in another layout."""
    is_outdated = (new / "config.json").exists() and not (new / MODELOPT_FILE).exists()
    return [MODELOPT_FILE] if is_outdated and (folder / MODELOPT_FILE).exists() else []


def _settings(folder: Path) -> object:
    return read_json(folder / "config.json").get("quantization_config")


def _require_other_variants_valid(folder: Path, staged: StagedFiles) -> None:
    """All variants in a folder share its config, which says which of their weights are packed."""
    leaving = {*staged.outdated, *(file.name for file in staged.folder.iterdir())}
    staying = [f for f in folder.glob("model.*safetensors") if f.name not in leaving]
    staying += [f for f in folder.glob("model-*-of-*.safetensors") if f.name not in leaving]
    has_configs = all((place / "config.json").exists() for place in (folder, staged.folder))
    if staying and has_configs and _settings(folder) != _settings(staged.folder):
        raise ValueError(
            f"save_pretrained: {min(staying)} needs the config.json that this save would replace; "
            "save into another folder"
        )


@contextmanager
def staged_checkpoint(folder: Path, variant: str | None) -> Iterator[Path]:
    """Yields an empty folder. If the block ends well, what it has saved there replaces the old."""
    with staged_files(folder) as staged:
        yield staged.folder
        staged.outdated += _old_shards(folder, staged.folder)
        staged.outdated += _other_form(folder, staged.folder, variant)
        staged.outdated += _old_settings(folder, staged.folder)
        _require_other_variants_valid(folder, staged)
