"""Finds safetensors and .npy files, and locates their tensors without reading the data."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tilewright._checkpoint.files import all_parts, escaped, file_size, visible_files
from tilewright._checkpoint.layouts import TENSOR_SCALE_ENDINGS
from tilewright._checkpoint.mx_tensors import is_block_scale
from tilewright._checkpoint.safetensors_file import FLOATS, Entry, read_header
from tilewright._checkpoint.shards import INDEX_ENDING, is_index, read_index
from tilewright._checkpoint.staging import is_vacant
from tilewright.cli.command import UsageError

MAX_NPY_HEADER_BYTES = 10_000
"""NumPy has the same limit, but applies it only after it has read a header of up to 4 GiB."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: np.dtype[Any] | None
    """None for a type that has neither NaN nor Inf."""
    shape: tuple[int, ...]
    offset: int
    order: Literal["C", "F"] = "C"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or is_vacant(path):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _walk(path, visited)


def _missing_shards(files: list[Path]) -> Iterator[Path]:
    """Finds gaps among names such as model-00001-of-00003, in folders that have no index."""
    indexed = {file.parent for file in files if is_index(file)}
    for file in files:
        if file.parent not in indexed:
            try:
                all_parts(file)
            except FileNotFoundError as error:
                yield Path(error.filename)


def files_in(folder: Path) -> list[Path]:
    """Lists the files to scan, at any depth and through links, including any missing shard.

    Hidden files and folders, such as caches, are skipped.
    """
    endings = ".safetensors", ".npy", INDEX_ENDING
    found = [file for file in _walk(folder, set()) if file.name.lower().endswith(endings)]
    if not found:
        raise UsageError(f"{folder}: expected .safetensors or .npy files in this folder, got none")
    return [*found, *_missing_shards(found)]


def shards_of(path: Path) -> list[Path]:
    """The files that an index lists, even if they are missing. Any other file stands for itself."""
    return sorted(set(read_index(path).values())) if is_index(path) else [path]


def _npy_tensors(path: Path) -> list[StoredTensor]:
    size, unreadable = file_size(path), f"{path}: not a readable .npy file"
    with path.open("rb") as file:
        magic, length = file.read(8), file.read(4)
    header_bytes = int.from_bytes(length[:2] if magic[6:7] == b"\1" else length, "little")
    if magic.startswith(np.lib.format.MAGIC_PREFIX) and header_bytes > MAX_NPY_HEADER_BYTES:
        raise UsageError(f"{unreadable}: expected a header of at most {MAX_NPY_HEADER_BYTES} bytes")
    try:
        with np.errstate(over="raise"):  # The product of the sizes may overflow.
            array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy evaluates the header, which can fail in many ways
        raise UsageError(f"{unreadable}: {escaped(error)}") from None
    if (end := array.offset + array.nbytes) < size:
        raise UsageError(
            f"{path}: its array ends at byte {end}, but the file has {size}; "
            "save each array to a file of its own"
        )
    dtype = array.dtype
    if dtype.kind == "V" or dtype.char in "gG":
        raise UsageError(
            f"{path}: expected plain numbers of up to 64 bits, got dtype {dtype}; "
            ".npy cannot name bfloat16 or float8, so save those as safetensors"
        )
    order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
    floats = dtype if dtype.kind in "fc" else None
    return [StoredTensor(path.stem, floats, array.shape, array.offset, order)]


def _is_scale_in_bytes(entry: Entry) -> bool:
    return entry.dtype == "U8" and bool(entry.shape) and is_block_scale(entry.name)


def _true_dtype(entry: Entry, keys: set[str]) -> str:
    """The dtype to scan an entry as, since block scales are floats even if stored as U8.

    A block scale with a tensor scale in its checkpoint is NVFP4's e4m3. Any other is e8m0.
    """
    if not _is_scale_in_bytes(entry):
        return entry.dtype
    siblings = {entry.name.removesuffix("weight_scale") + end for end in TENSOR_SCALE_ENDINGS}
    siblings.add(entry.name.removesuffix("_scales") + "_tensor_scale")  # as in MXExperts
    return "F8_E4M3" if siblings & keys else "F8_E8M0"


class Catalogue:
    """Lists the tensors of files, and remembers the keys of their checkpoints' other shards."""

    def __init__(self) -> None:
        self._keys: dict[Path, set[str]] = {}

    def _checkpoint_keys(self, path: Path) -> set[str]:
        """Those of the index that lists this file, or else those of its numbered siblings.

        A damaged or missing neighbour is passed over. It is reported if it is scanned itself.
        """
        if path not in self._keys:
            for index in visible_files(path.parent, INDEX_ENDING):
                with suppress(OSError, ValueError):
                    listed = read_index(index)
                    keys = set(listed)
                    self._keys.update((shard, keys) for shard in listed.values())
        if path not in self._keys:
            self._keys[path] = keys = set()
            with suppress(FileNotFoundError):
                for shard in all_parts(path):
                    self._keys[shard] = keys
                    with suppress(OSError, ValueError):
                        keys.update(entry.name for entry in read_header(shard))
        return self._keys[path]

    def _safetensors_tensors(self, path: Path) -> list[StoredTensor]:
        dtypes = {name: np.dtype(dtype) for name, dtype in FLOATS.items()}
        entries = read_header(path)
        keys = {entry.name for entry in entries}
        if any(map(_is_scale_in_bytes, entries)):
            keys |= self._checkpoint_keys(path)
        return [
            StoredTensor(e.name, dtypes.get(_true_dtype(e, keys)), e.shape, e.offset)
            for e in entries
        ]

    def tensors_of(self, path: Path) -> list[StoredTensor]:
        """In the order in which they are stored."""
        return (_npy_tensors if path.suffix.lower() == ".npy" else self._safetensors_tensors)(path)
