"""Checks and memory-maps one safetensors file.

The safetensors library's own NumPy reader copies the data, and lacks the narrow floats.
"""

import json
import math
import operator
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np
import safetensors

from tilewright._checkpoint.files import (
    MAX_HEADER_BYTES,
    escaped,
    file_size,
    past_limits,
    require_few_values,
)
from tilewright._types import Array

FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
"""The types that can hold a NaN."""

_DTYPES: dict[str, Any] = {
    **FLOATS,
    "BOOL": np.bool_,
    **{f"{sign}{8 * size}": f"{sign.lower()}{size}" for sign in "IU" for size in (1, 2, 4, 8)},
}

_OTHER_KINDS = {
    b"vers": "a Git LFS pointer; run `git lfs pull`",
    b"PK\3\4": "a zip archive, such as PyTorch saves",
    b"GGUF": "a GGUF file",
}


@dataclass(frozen=True)
class Entry:
    """A tensor as the header describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """Where the data begins, in bytes from the start of the file."""
    nbytes: int


@dataclass(frozen=True)
class MappedTensor:
    file: Path
    name: str
    dtype: str
    """As safetensors names it, such as "BF16" or "F8_E8M0"."""
    array: Array
    """A view of the file, which need not be aligned. F4 comes as bytes, two elements in each."""

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {list(self.array.shape)})"


def _entries(header: bytes) -> list[Entry]:
    described = json.loads(header)
    described.pop("__metadata__", None)
    entries = []
    for name, fields in described.items():
        begin, end = fields["data_offsets"]
        # What is not a string or an integer raises TypeError.
        dtype, shape = sys.intern(fields["dtype"]), tuple(map(operator.index, fields["shape"]))
        offset = 8 + len(header) + begin
        entries.append(Entry(name, dtype, shape, offset, end - begin))
    return sorted(entries, key=lambda entry: entry.offset)


def _explain(header: bytes, size: int) -> str | None:
    """Names the tensor at fault, which the library's messages do not."""
    try:
        for entry in _entries(header):
            if fault := past_limits(entry.name, entry.shape):
                return fault
            if (end := entry.offset + entry.nbytes) > size:
                return f"truncated: {entry.name!r} ends at byte {end}, but the file has {size}"
            if entry.dtype in _DTYPES:
                nbytes = math.prod(entry.shape) * np.dtype(_DTYPES[entry.dtype]).itemsize
                if nbytes != entry.nbytes:
                    return (
                        f"{entry.name!r} ({entry.dtype} {list(entry.shape)}) must have "
                        f"{nbytes} bytes, got {entry.nbytes}"
                    )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        pass  # the header itself is damaged
    return None


def read_header(path: Path) -> list[Entry]:
    """Lists the file's tensors in stored order, after checking them against the file's size."""
    size, unreadable = file_size(path), f"{path}: not a readable safetensors file"
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if length > MAX_HEADER_BYTES:
            if kind := _OTHER_KINDS.get(start[:4]):
                raise ValueError(f"{unreadable}: it is {kind}")
            raise ValueError(f"{unreadable}: expected a header of at most {MAX_HEADER_BYTES} bytes")
        if 8 + length > size:
            raise ValueError(f"{unreadable}: truncated in its header, at byte {size}")
        header = file.read(length)
    require_few_values(path, header)
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
        entries = _entries(header)
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        reason = _explain(header, size) or escaped(error)
        raise ValueError(f"{unreadable}: {reason}") from None
    for entry in entries:
        if fault := past_limits(entry.name, entry.shape):
            raise ValueError(f"{path}: {fault}")
    return entries


def _view(content: Array, entry: Entry) -> Array:
    stored = content[entry.offset : entry.offset + entry.nbytes]
    if entry.dtype in _DTYPES:
        typed: Array = stored.view(_DTYPES[entry.dtype])
        return typed.reshape(entry.shape)
    if entry.dtype == "F4" and entry.shape[-1] % 2 == 0:
        return stored.reshape(*entry.shape[:-1], entry.shape[-1] // 2)
    return stored  # its rows are not whole bytes


def map_file(path: Path, mode: Literal["r", "c"] = "r") -> list[MappedTensor]:
    """Maps a file's tensors. They share one mapping, which lasts as long as any of them."""
    entries = read_header(path)
    with path.open("rb") as file:
        content = np.memmap(file, np.uint8, mode)
    return [MappedTensor(path, e.name, e.dtype, _view(content, e)) for e in entries]
