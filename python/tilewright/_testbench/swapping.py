"""Replaces files in several subfolders, so that a kill leaves all the old ones or all the new.

`staged_files` does that within one folder. So each file is first copied into one hidden folder, the
*hub*, and a link to that copy takes its place. When the hub has changed, the files come back.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from tilewright._checkpoint.staging import duplicate, staged_files

_HUB = ".tilewright-swap"


def _in_hub(name: str) -> str:
    return quote(name, safe="")


def _leads_to_hub(path: Path) -> bool:
    return path.is_symlink() and path.readlink().parent.name == _HUB


def is_vacant(path: Path) -> bool:
    """Whether a killed writer left this link for a file that only the other version has."""
    return _leads_to_hub(path) and not path.exists()


def _spare_name(path: Path) -> Path:
    spare = path.with_name(f"{_HUB}-next")
    spare.unlink(missing_ok=True)
    return spare


def _divert(path: Path, copy: Path) -> None:
    """Afterwards `path` is a link to `copy`, and reads as it did."""
    if _leads_to_hub(path):
        return
    copy.unlink(missing_ok=True)
    if path.exists():
        duplicate(path, copy)
    path.parent.mkdir(exist_ok=True)
    link = _spare_name(path)
    try:
        link.symlink_to(os.path.relpath(copy, path.parent.resolve()))
    except OSError:
        # Without links, the best we can do is never to show old and new files together.
        path.unlink(missing_ok=True)
    else:
        link.replace(path)


def _bring_back(folder: Path, hub: Path, names: Iterable[str]) -> None:
    # Entering locks the hub, and completes any change that was under way in it.
    with staged_files(hub):
        for copy in [copy for copy in hub.iterdir() if copy.is_file()]:
            path = folder / unquote(copy.name)
            if _leads_to_hub(path) or not os.path.lexists(path):
                duplicate(copy, spare := _spare_name(path))
                spare.replace(path)
            copy.unlink()
        for path in filter(is_vacant, map(folder.joinpath, names)):
            path.unlink()
    with suppress(OSError):
        hub.rmdir()


def swap_files(folder: Path, new: dict[str, bytes], outdated: list[str]) -> None:
    """Names are relative to `folder`. Replaced files keep their modes, and other files stay."""
    hub, names = folder.resolve() / _HUB, [*new, *outdated]
    try:
        with staged_files(hub) as staged:
            for name, data in new.items():
                (staged.folder / _in_hub(name)).write_bytes(data)
            staged.outdated += map(_in_hub, outdated)
            for name in names:
                _divert(folder / name, hub / _in_hub(name))
    finally:
        _bring_back(folder, hub, names)
