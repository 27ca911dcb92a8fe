"""Wherever a writer fails or is killed, a folder shows the old files or the new ones, whole."""

import errno
import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from tilewright._checkpoint.files import visible_files
from tilewright._checkpoint.staging import staged_files, staged_folder

OLD = {"config": "old", "shard-1": "old 1", "shard-2": "old 2", "tokenizer": "same"}
NEW = {"config": "new", "shard-1": "new 1", "single": "new", "tokenizer": "same"}
STEPS = ["fsync", "link", "mkdir", "rename", "replace", "rmdir", "symlink", "unlink"]


def fill(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)


def shown(folder):
    """What another library finds there, which must be what we find."""
    files = {file.name: file.read_text() for file in folder.iterdir() if file.is_file()}
    assert [file.name for file in visible_files(folder, "")] == sorted(files)
    return files


def replace_files(folder, stop=False):
    with staged_files(folder) as staged:
        if stop:
            raise InterruptedError
        fill(staged.folder, {name: NEW[name] for name in NEW if name != "tokenizer"})
        staged.outdated.append("shard-2")


def replace_folder(folder, stop=False):
    with staged_folder(folder, replace=True) as new:
        if stop:
            raise InterruptedError
        fill(new, NEW)


def old_folder(root):
    """One of its files is a relative link, as in the Hugging Face cache."""
    (root / "model").mkdir(parents=True)
    fill(root / "model", OLD)
    (root / "model/shard-1").rename(root / "blob")
    (root / "model/shard-1").symlink_to("../blob")
    return root / "model"


def before_each_step(patch, action):
    """The steps that `action` itself takes do not count."""
    is_acting = False

    def watched(real):
        def step(*arguments, **options):
            nonlocal is_acting
            if not is_acting:
                is_acting = True
                try:
                    action()
                finally:
                    is_acting = False
            return real(*arguments, **options)

        return step

    for name in STEPS:
        patch.setattr(os, name, watched(getattr(os, name)))


def left_by_kills(write, root):
    """A copy of the folder before each step, which is what a kill there would leave."""
    folder, copies = old_folder(root / "live"), []

    def copy():
        copies.append(shutil.copytree(folder.parent, root / str(len(copies)), symlinks=True))

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(patch, copy)
        write(folder)
    assert shown(folder) == NEW
    return [copy / "model" for copy in copies]


def after_a_failed_write(write, folder):
    with pytest.raises(InterruptedError):
        write(folder, stop=True)
    assert not list(folder.parent.rglob(".*"))
    return shown(folder)


def refuse(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("write", [replace_files, replace_folder])
def test_a_kill_at_any_step(write, tmp_path):
    folders = left_by_kills(write, tmp_path)
    states = [shown(folder) for folder in folders]
    assert [state for state, _ in itertools.groupby(states)] == [OLD, NEW]
    for folder, state in zip(folders, states, strict=True):
        assert after_a_failed_write(write, folder) == state
        write(folder)
        assert (shown(folder), len(list(folder.iterdir()))) == (NEW, len(NEW))
        assert (folder.parent / "blob").read_text() == OLD["shard-1"]


@pytest.mark.parametrize("write", [replace_files, replace_folder])
def test_a_disk_that_is_full_from_any_step_on(write, tmp_path):
    states = []
    for last in range(len(left_by_kills(write, tmp_path / "count"))):
        folder, steps = old_folder(tmp_path / str(last)), itertools.count()

        def fail(steps=steps, last=last):
            if next(steps) >= last:
                refuse(errno.ENOSPC)()

        with pytest.MonkeyPatch.context() as patch, suppress(OSError):
            before_each_step(patch, fail)
            write(folder)
        states.append(shown(folder))
        assert after_a_failed_write(write, folder) == states[-1]
    assert [state for state, _ in itertools.groupby(states)] == [OLD, NEW]


def test_a_file_system_that_cannot_exchange_folders(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright._checkpoint.staging._exchange", lambda *_: False)
    folders = left_by_kills(replace_folder, tmp_path)
    assert sum(not folder.exists() for folder in folders) == 1
    states = [after_a_failed_write(replace_folder, folder) for folder in folders]
    assert [state for state, _ in itertools.groupby(states)] == [OLD, NEW]


def test_a_file_system_without_hard_links_or_locks(tmp_path, monkeypatch):
    monkeypatch.setattr("os.link", refuse(errno.EPERM))
    monkeypatch.setattr("fcntl.flock", refuse(errno.ENOSYS))
    states = map(shown, left_by_kills(replace_files, tmp_path))
    assert [state for state, _ in itertools.groupby(states)] == [OLD, NEW]


def test_a_file_system_without_links_never_mixes_old_and_new(tmp_path, monkeypatch):
    real = Path.symlink_to

    def outside_the_workspace(link, target):
        (refuse(errno.EPERM) if link.parent.name.startswith(".") else real)(link, target)

    monkeypatch.setattr(Path, "symlink_to", outside_the_workspace)
    for folder in left_by_kills(replace_files, tmp_path):
        assert shown(folder).items() <= OLD.items() or shown(folder).items() <= NEW.items()
        files = after_a_failed_write(replace_files, folder)
        assert files == OLD or files.items() >= NEW.items()


def test_the_folder_its_subfolders_and_the_modes_of_its_files_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(old_folder(tmp_path))
    Path("runs").mkdir()
    Path("config").chmod(0o640)
    replace_files(Path())
    assert (shown(Path()), Path("runs").is_dir()) == (NEW, True)
    assert Path("config").lstat().st_mode == 0o100640


def test_a_second_writer_is_refused(tmp_path):
    folder = old_folder(tmp_path)
    with staged_files(folder) as staged:
        fill(staged.folder, {"config": "first"})
        with pytest.raises(ValueError, match="another run is writing it"):
            replace_files(folder)
    assert shown(folder) == OLD | {"config": "first"}
