"""Guards the OUT of `tilewright quantize`, so that writing it can lose nothing else."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilewright._checkpoint.companions import CONFIG
from tilewright._checkpoint.files import read_json
from tilewright._checkpoint.settings import is_ours
from tilewright._checkpoint.shards import INDEX, SINGLE
from tilewright._checkpoint.staging import staged_folder, workspace_beside
from tilewright.cli.command import UsageError, printable


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError for a loop


def _holds(folder: Path, path: Path) -> bool:
    """Whatever links lead to either. A folder holds itself."""
    path = _real(path)
    return folder.exists() and any(p.exists() and p.samefile(folder) for p in (path, *path.parents))


def require_apart(source: Path, inputs: list[Path], target: Path) -> None:
    if source.is_dir() and _holds(source, target):
        raise UsageError(f"{target}: OUT must be outside IN, which is never changed")
    for file in inputs:
        if _holds(target, file) or _holds(target, file.parent):
            raise UsageError(f"{target}: OUT must not hold {file}, since IN is never changed")


def _checkpoint_config(folder: Path) -> dict[str, Any] | None:
    """None unless the folder has a config and weights. The weights may be damaged."""
    try:
        has_weights = (folder / SINGLE).is_file() or (folder / INDEX).is_file()
        return read_json(folder / CONFIG) if has_weights else None
    except (FileNotFoundError, ValueError):
        return None


def _require_replaceable(target: Path, force: bool) -> None:
    if not (entries := sorted(target.iterdir())):
        return
    if (config := _checkpoint_config(target)) is None:
        raise UsageError(
            f"{target}: holds {entries[0].name}, but no {CONFIG} with {SINGLE} or its shards; "
            "even --force replaces only a checkpoint"
        )
    is_earlier_output = is_ours(config.get("quantization_config"))
    if (inner := next(filter(Path.is_dir, entries), None)) and not is_earlier_output:
        raise UsageError(
            f"{target}: holds the folder {inner.name} and no quantised checkpoint, "
            "so even --force does not replace it"
        )
    if not force:
        raise UsageError(f"{target}: exists already; pass --force to replace it")


def require_room(target: Path, force: bool) -> None:
    if target.suffix.lower() in (".safetensors", ".gguf") or (
        target.exists() and not target.is_dir()
    ):
        raise UsageError(f"{target}: OUT must name a folder, for the weights and their config")
    if not target.exists():
        return
    if os.path.ismount(_real(target)) or _holds(target, Path.cwd()):
        raise UsageError(
            f"{target}: a mount point or the working folder cannot be replaced; "
            "name a new folder inside it"
        )
    _require_replaceable(target, force)


@contextmanager
def staged_target(target: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes OUT if the block ends well."""
    try:
        with staged_folder(_real(target), force) as folder:
            yield folder
            require_room(target, force)  # again, since writing can take hours
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"{target}: was not written: {error}") from None
    if (workspace := workspace_beside(_real(target))).exists():
        print(
            f"note: some files of an earlier {printable(str(target))} could not be deleted; "
            f"they are in {printable(str(workspace))}",
            file=sys.stderr,
        )
