"""Keeps the sample on which a kernel failed, with what the kernel made of it."""

import os
import tempfile
from pathlib import Path

from tilewright._checkpoint.staging import staged_folder
from tilewright._testbench.folders import (
    contents_of,
    fill,
    read_description,
    sample_paths,
)
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.raw_files import require_replaceable
from tilewright._testbench.running import ACTUAL
from tilewright._testbench.verifying import Trial

LOG = "command.log"


def require_keepable(folder: Path) -> None:
    """The whole folder will be replaced, so it may hold nothing but an earlier failure."""
    parent = next((path for path in folder.absolute().parents if path.exists()), folder)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise ValueError(f"{folder}: --keep cannot write in {parent}")
    if not folder.exists():
        return
    if not folder.is_dir() or folder.is_mount() or Path.cwd().is_relative_to(folder.resolve()):
        raise ValueError(f"{folder}: --keep needs a folder of its own, which it can replace")
    ours: set[Path] = set()
    if (folder / LOG).is_file() and (stated := read_description(folder)):
        op = SAMPLED[stated.op](stated.shape, stated.dtype)
        ours = {*sample_paths(op, folder), folder / ACTUAL, folder / LOG}
    for path in folder.rglob("*"):
        if path not in ours and not any(path == own.parent for own in ours):
            raise ValueError(
                f"{path}: verify did not write this, so --keep will not replace its folder"
            )
        if path.is_file():
            require_replaceable(path)


def keep(trial: Trial, folder: Path | None) -> Path:
    """By default in a new folder among the system's temporary files."""
    sample, outcome = trial.case.recipe.make(), trial.outcome
    contents = contents_of(sample) | {LOG: outcome.output.encode()}
    if outcome.result is not None:
        contents[ACTUAL] = sample.op.result_file().encode(outcome.result)
    folder = folder or Path(tempfile.mkdtemp(prefix=f"tilewright-{sample.op.name}-"))
    require_keepable(folder)
    with staged_folder(folder.resolve(), replace=True) as staged:
        fill(staged, contents)
        for name in contents:
            if (folder / name).exists():
                (staged / name).chmod((folder / name).stat().st_mode)
    return folder
