"""Raw little-endian arrays, as CANN's samples store them."""

import math
import os
import stat
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright._adapter import NUMPY_DTYPES
from tilewright._types import Array
from tilewright.cli.command import UsageError


def size_of(path: Path) -> int | None:
    """None if there is no such file."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{path}: expected a regular file, got a folder or a device")
    return status.st_size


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
    def size(self) -> int:
        size = math.prod(self.shape) * NUMPY_DTYPES[self.dtype].itemsize
        return size + -size % self.padded_to

    def require(self, path: Path) -> None:
        actual = size_of(path)
        if actual != self.size:
            padding = f", padded to a multiple of {self.padded_to}" if self.padded_to > 1 else ""
            raise UsageError(
                f"{path}: expected {self.size} bytes ({self.dtype} {list(self.shape)}{padding}), "
                + ("but the file is missing" if actual is None else f"got {actual} bytes")
            )

    def read(self, path: Path) -> Array:
        self.require(path)
        return np.fromfile(path, NUMPY_DTYPES[self.dtype], math.prod(self.shape)).reshape(
            self.shape
        )

    def write(self, path: Path, array: Array) -> None:
        """The file appears whole or not at all."""
        with np.errstate(over="ignore"):
            data = array.astype(NUMPY_DTYPES[self.dtype]).tobytes().ljust(self.size, b"\0")
        if path.exists() and not path.is_file():  # a pipe, or /dev/stdout
            path.write_bytes(data)
            return
        target = path.resolve()
        partial = target.with_name(f".tilewright-{os.getpid()}.partial")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(data)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"{path}: cannot be written: {error.strerror}") from None
