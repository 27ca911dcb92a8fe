"""Raw little-endian arrays, as CANN's samples store them."""

import math
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright._adapter import NUMPY_DTYPES
from tilewright._types import Array

OTHER_HALF = {"float16": "bfloat16", "bfloat16": "float16"}


class WrongSize(ValueError):
    """A file is missing, short or long."""


def size_of(path: Path) -> int | None:
    """None if there is no such file."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path}: expected a regular file, got a folder or a device")
    return status.st_size


def rounded(values: Array, dtype: str) -> Array:
    """What is too large for the dtype becomes Inf."""
    with np.errstate(all="ignore"):
        return values.astype(NUMPY_DTYPES[dtype], copy=False)


def doubles(values: Array) -> Array:
    return rounded(values, "float64")


@dataclass(frozen=True)
class RawFile:
    """One file of a sample folder."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    optional: bool = False
    padded_to: int = 1
    """Zeros follow the array, up to a multiple of this many bytes."""

    @property
    def itemsize(self) -> int:
        return NUMPY_DTYPES[self.dtype].itemsize

    @property
    def size(self) -> int:
        size = math.prod(self.shape) * self.itemsize
        return size + -size % self.padded_to

    def require(self, path: Path) -> None:
        actual = size_of(path)
        if actual != self.size:
            padding = f", padded to a multiple of {self.padded_to}" if self.padded_to > 1 else ""
            raise WrongSize(
                f"{path}: expected {self.size} bytes ({self.dtype} {list(self.shape)}{padding}), "
                + ("but the file is missing" if actual is None else f"got {actual} bytes")
            )

    def read(self, path: Path) -> Array:
        self.require(path)
        values = np.fromfile(path, NUMPY_DTYPES[self.dtype], math.prod(self.shape))
        return values.reshape(self.shape)

    def encode(self, array: Array) -> bytes:
        return rounded(array, self.dtype).tobytes().ljust(self.size, b"\0")


def require_replaceable(path: Path) -> None:
    """A rename would replace even a file that its owner has protected."""
    if size_of(path) is not None and not (
        path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)
    ):
        raise ValueError(f"{path}: is read-only, so it was not replaced")


def write_whole(path: Path, data: bytes) -> None:
    """A file appears whole or not at all, with the mode of the one that it replaces."""
    names_descriptor = path.absolute().is_relative_to("/dev/fd") or path == Path("/dev/stderr")
    if names_descriptor or (path.exists() and not path.is_file()):
        with path.open("ab") as stream:  # The shell may have opened it to add to a log.
            stream.write(data)
        return
    require_replaceable(path)
    target = path.resolve()
    partial = target.with_name(f".tilewright-{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                if target.exists():
                    shutil.copymode(target, partial)
                stream.write(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(f"{path}: cannot be written: {error.strerror}") from None
