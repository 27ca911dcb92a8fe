"""A folder that appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def _clear(new: Path, old: Path, target: Path) -> None:
    if old.exists() and new.exists() and not target.exists():  # it stopped between two renames
        old.rename(target)
    for folder in (old, new):
        if folder.exists():
            shutil.rmtree(folder)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(workspace: Path, target: Path) -> Iterator[None]:
    """The system drops a killed process's lock, which tells its leftovers from work under way."""
    workspace.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        cleanup.callback(_remove_if_empty, workspace)
        lock = cleanup.enter_context((workspace / "lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.fstat(lock.fileno()).st_nlink > 0  # else its holder has just removed it
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            raise ValueError(f"{target}: another run is writing it")
        cleanup.callback(os.unlink, lock.name)
        yield


@contextmanager
def staged_folder(target: Path, replace: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `target` if the block ends well."""
    workspace = target.with_name(f".{target.name}.tilewright-partial")
    new, old = workspace / "new", workspace / "old"
    with _locked(workspace, target):
        _clear(new, old, target)
        try:
            new.mkdir()
            yield new
            _sync(*new.rglob("*"), new)
            if replace and target.exists():
                target.rename(old)
            new.rename(target)  # this fails if files have appeared there meanwhile
        finally:
            _clear(new, old, target)
