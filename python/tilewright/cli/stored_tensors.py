"""Where the tensors of safetensors and .npy files lie, without reading them."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np
import safetensors

from tilewright.cli.command import UsageError
from tilewright.cli.raw_files import size_of

_INDEX = ".safetensors.index.json"

# The types of safetensors that can hold a NaN.
_FLOATS = {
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
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _walk(path, visited)


def files_in(folder: Path) -> list[Path]:
    """At any depth and through links, without hidden ones such as caches."""
    endings = ".safetensors", ".npy", _INDEX
    found = [file for file in _walk(folder, set()) if file.name.lower().endswith(endings)]
    if not found:
        raise UsageError(f"{folder}: expected .safetensors or .npy files in this folder, got none")
    return found


def shards_of(path: Path) -> list[Path]:
    """The files that an index lists, even if they are missing. Any other file stands for itself."""
    if not path.name.lower().endswith(_INDEX):
        return [path]
    try:
        shards = json.loads(path.read_bytes())["weight_map"].values()
        return sorted({path.parent / shard for shard in shards})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(f"{path}: expected JSON with a weight_map of file names") from None


def _npy_tensors(path: Path) -> list[StoredTensor]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy evaluates the header, which can fail in many ways
        raise UsageError(f"{path}: not a readable .npy file: {error}") from None
    dtype = array.dtype
    if dtype.kind == "V" or dtype.char in "gG":
        raise UsageError(
            f"{path}: expected plain numbers of up to 64 bits, got dtype {dtype}; "
            ".npy cannot name bfloat16 or float8, so save those as safetensors"
        )
    order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
    floats = dtype if dtype.kind in "fc" else None
    return [StoredTensor(path.stem, floats, array.shape, array.offset, order)]


def _safetensors_tensors(path: Path) -> list[StoredTensor]:
    with path.open("rb") as file:
        try:
            with safetensors.safe_open(path, "numpy"):
                pass  # it has checked the header against the file, but cannot read every dtype
        except safetensors.SafetensorError as error:
            raise UsageError(f"{path}: not a readable safetensors file: {error}") from None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    tensors = [
        StoredTensor(
            name,
            np.dtype(_FLOATS[entry["dtype"]]) if entry["dtype"] in _FLOATS else None,
            tuple(entry["shape"]),
            start + entry["data_offsets"][0],
        )
        for name, entry in header.items()
    ]
    return sorted(tensors, key=lambda tensor: tensor.offset)


def tensors_of(path: Path) -> list[StoredTensor]:
    """In the order of the file."""
    if size_of(path) is None:
        raise UsageError(f"{path}: no such file")
    return (_npy_tensors if path.suffix.lower() == ".npy" else _safetensors_tensors)(path)
