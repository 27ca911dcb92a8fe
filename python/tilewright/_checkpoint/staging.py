"""Writing that leaves the old files or the new ones, whole, wherever it fails or is killed.

All is first written in a hidden *workspace*, and then takes its place in one step. The next writer
clears up after one that was killed.
"""

import ctypes
import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

_WORKSPACE = ".tilewright-partial"
_UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def _if_supported() -> Iterator[None]:
    """Some file systems, mostly those of networks, have no locks or cannot flush a folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with _if_supported():
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_file(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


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
            with _if_supported():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.fstat(lock.fileno()).st_nlink > 0  # else its holder has just removed it
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            raise ValueError(f"{target}: another run is writing it")
        cleanup.callback(_remove_file, workspace / "lock")
        yield


def _remove_tree(folder: Path) -> None:
    """As much of it as we may. A read-only folder must become writable to be emptied."""
    with suppress(OSError):
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if path.is_dir() and not path.is_symlink():
                _remove_tree(path)
            else:
                _remove_file(path)
        folder.rmdir()


def _empty(workspace: Path) -> None:
    """What cannot be deleted gets a name that no later run needs, and is no reason to fail."""
    with suppress(OSError):
        for path in sorted({*workspace.iterdir()} - {workspace / "lock"}):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
                continue
            _remove_tree(path)
            if path.exists() and not path.name.startswith("undeleted-"):
                path.rename(workspace / f"undeleted-{uuid.uuid4().hex[:8]}")


def _copy_access(source: Path, copy: Path) -> None:
    """Its mode and access lists and, as far as we may give them, its group and owner."""
    status = source.stat()
    with suppress(OSError):
        os.chown(copy, -1, status.st_gid)
        os.chown(copy, status.st_uid, -1)
    with suppress(PermissionError), _if_supported():
        shutil.copystat(source, copy)
        os.utime(copy)


# A whole folder.


def workspace_beside(target: Path) -> Path:
    """It outlasts `staged_folder` only if some of the old folder could not be deleted."""
    return target.with_name(f".{target.name}{_WORKSPACE}")


def _exchange(first: Path, second: Path) -> bool:
    """Whether the two have swapped names, in one step. Not every file system can do that."""
    at_working_folder, rename_exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = at_working_folder, bytes(first), at_working_folder, bytes(second), rename_exchange
    return rename is not None and rename(*arguments) == 0


@contextmanager
def staged_folder(target: Path, replace: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `target` if the block ends well."""
    workspace = workspace_beside(target)
    new, old = workspace / "new", workspace / "old"

    def clear_up() -> None:
        if old.exists() and new.exists() and not target.exists():  # it stopped between two renames
            old.rename(target)
        _empty(workspace)

    with _locked(workspace, target):
        clear_up()
        try:
            new.mkdir()
            if target.exists():
                _copy_access(target, new)
            yield new
            _sync(*new.rglob("*"), new)
            if not (replace and target.exists()):
                new.rename(target)  # this fails if files have appeared there meanwhile
            elif not _exchange(new, target):
                target.rename(old)
                new.rename(target)
            with suppress(
                OSError
            ):  # The folder is in place, so the caller must not hear otherwise.
                _sync(target.parent)
        finally:
            clear_up()


# Some files of a folder. The folder itself must stay, since it may be a mount point, or hold other
# work. No system call renames several files at once, so each name first becomes a link that leads
# through one more link, `current`, to its old file. Pointing `current` at the new files changes
# them all in one step. Then each file takes the place of its link.


def _route(name: str) -> Path:
    return Path(_WORKSPACE, "current", name)


def _is_routed(path: Path) -> bool:
    return path.is_symlink() and path.readlink() == _route(path.name)


def is_vacant(path: Path) -> bool:
    """Whether a killed writer left this link for a file that only the other version has."""
    return _is_routed(path) and not path.exists()


def duplicate(file: Path, copy: Path) -> None:
    """Without copying its bytes, where the file system allows."""
    if file.is_symlink():
        copy.symlink_to(os.path.realpath(file))
        return
    try:
        os.link(file, copy)
    except OSError:
        shutil.copy2(file, copy)
        _sync(copy)


def _point(link: Path, destination: Path, workspace: Path) -> None:
    """Makes a link in one step, in place of whatever has its name."""
    (workspace / "link").symlink_to(destination)
    (workspace / "link").replace(link)


def _swap_files(folder: Path, workspace: Path, names: list[str]) -> None:
    try:
        (workspace / "current").symlink_to("old")
    except OSError as error:
        if error.errno not in (errno.EPERM, *_UNSUPPORTED):
            raise
        # Without links, the best we can do is never to show old and new files together.
        (workspace / "new").rename(workspace / "ready")
        for name in names:
            (folder / name).unlink(missing_ok=True)
        return
    (workspace / "old").mkdir()
    for name in names:
        if os.path.lexists(folder / name):
            duplicate(folder / name, workspace / "old" / name)
    _sync(workspace / "old", workspace)
    for name in names:
        _point(folder / name, _route(name), workspace)
    _sync(folder)
    _point(workspace / "current", Path("new"), workspace)
    _sync(workspace)


def _settle(folder: Path, workspace: Path) -> None:
    """Puts the files that count in their places, from any point of `_swap_files`."""
    for link in list(filter(_is_routed, folder.iterdir())):
        if os.path.lexists(file := folder / _route(link.name)):
            file.replace(link)
        else:
            link.unlink()
    for file in list(workspace.glob("ready/*")):
        file.replace(folder / file.name)
    _sync(folder)
    _empty(workspace)


@dataclass
class StagedFiles:
    folder: Path
    """Where the new files are written. It starts empty."""
    outdated: list[str] = field(default_factory=list)
    """The names of old files that go when the new ones come."""


@contextmanager
def staged_files(folder: Path) -> Iterator[StagedFiles]:
    """If the block ends well, the staged files all move to `folder`. Its other files stay."""
    workspace = folder / _WORKSPACE
    new = workspace / "new"
    with _locked(workspace, folder):
        _settle(folder, workspace)
        try:
            new.mkdir()
            staged = StagedFiles(new)
            yield staged
            names = set(staged.outdated)
            for file in new.iterdir():
                names.add(file.name)
                if (folder / file.name).is_file():
                    _copy_access(folder / file.name, file)
            _sync(*new.iterdir(), new)
            _swap_files(folder, workspace, sorted(names))
        finally:
            _settle(folder, workspace)
