"""The MXFP4 tensors of GGUF files. Importing this needs the gguf package."""

import math
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tilewright._checkpoint.files import (
    MAX_AXES,
    MAX_HEADER_BYTES,
    all_parts,
    escaped,
    file_size,
    past_limits,
)
from tilewright._checkpoint.layouts import BLOCK, MAX_MX_AXES
from tilewright._mx import MXTensor
from tilewright._types import Array

MAX_ENTRIES = 1 << 15
"""Of metadata keys, and of tensors. Experts are stacked, so the largest models have about 2000."""
MAX_STRINGS = 1 << 21
"""In one array, such as a vocabulary."""

_BLOCK_BYTES = 17
_PIECE = 1 << 14
"""Blocks that are converted at once, within the cache."""


class _Reader(gguf.GGUFReader):
    """The package's reader trusts every count, and makes arrays of each token of a vocabulary."""

    _in_header = True

    def _require(self, end: int) -> None:
        if end > self.data.size:
            raise ValueError(f"truncated in its header, at byte {self.data.size}")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"expected a header of at most {MAX_HEADER_BYTES} bytes")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if dtype is np.uint64 and count > MAX_AXES:  # only a shape is read so
            raise ValueError(f"expected tensors of at most {MAX_AXES} axes, got {count}")
        if self._in_header:
            self._require(offset + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Steps over arrays, since none is needed."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            if count > MAX_STRINGS:
                raise ValueError(f"expected at most {MAX_STRINGS} strings in an array, got {count}")
            length = struct.Struct(">Q" if self.endianess == gguf.GGUFEndian.BIG else "<Q")
            content = self.data.data
            for _ in range(count):
                self._require(end + 8)
                end += 8 + length.unpack_from(content, end)[0]
        elif kind == gguf.GGUFValueType.ARRAY:
            raise ValueError("expected no arrays of arrays in its metadata")
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        self._require(end)
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]

    def _build_fields(self, offs: int, count: int) -> int:
        counts = [self.fields[f"GGUF.{what}_count"].contents() for what in ("tensor", "kv")]
        if max(counts) > MAX_ENTRIES:
            raise ValueError(f"expected at most {MAX_ENTRIES} tensors and keys, got {counts}")
        return super()._build_fields(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Checks them all, and builds those in MXFP4."""
        self._in_header = False
        wanted, end = [], 0
        for field in sorted(fields, key=lambda field: int(field.parts[-1][0])):
            *_, dims, (kind,), (offset,) = field.parts
            if fault := past_limits(field.name, dims.tolist()):
                raise ValueError(fault)
            if kind == gguf.GGMLQuantizationType.MXFP4:
                if not 1 <= len(dims) <= MAX_MX_AXES or dims[0] % BLOCK:
                    raise ValueError(
                        f"{field.name!r} must have 1 to {MAX_MX_AXES} axes and rows of whole "
                        f"blocks, got {dims[::-1].tolist()}"
                    )
                wanted.append(field)
            # A type that is newer than the package has no known size.
            block, block_bytes = gguf.GGML_QUANT_SIZES.get(kind, (1, 0))
            if (begin := int(start_offs) + int(offset)) < end:
                raise ValueError(f"{field.name!r} overlaps the tensor before it")
            end = begin + math.prod(map(int, dims)) // block * block_bytes
            if end > self.data.size:
                raise ValueError(
                    f"truncated: {field.name!r} ends at byte {end}, "
                    f"but the file has {self.data.size}"
                )
        super()._build_tensors(start_offs, wanted)

    def number(self, key: str, default: int) -> Any:
        """None for a string or an array."""
        if (field := self.fields.get(key)) is None:
            return default
        return field.contents() if field.types[0] in self.gguf_scalar_to_np else None


def _open(path: Path) -> _Reader:
    file_size(path)
    try:
        return _Reader(path)
    except (ValueError, KeyError, OverflowError) as error:
        raise ValueError(f"{path}: not a readable GGUF file: {escaped(error)}") from None


def _open_all_parts(path: Path) -> dict[Path, _Reader]:
    named = _open(path)
    count = named.number("split.count", 1)
    if count in (0, 1):  # llama.cpp writes 0 when it merges parts
        return {path: named}
    parts = all_parts(path)
    if len(parts) != count or path not in parts:
        raise ValueError(
            f"{path}: is one of {count!r} parts, whose names must end as -00001-of-0000N.gguf does"
        )
    readers = {part: named if part == path else _open(part) for part in parts}
    for number, (part, reader) in enumerate(readers.items()):
        if (reader.number("split.no", -1), reader.number("split.count", 1)) != (number, count):
            raise ValueError(f"{part}: its header does not say part {number + 1} of {count}")
    return readers


def _convert(stored: Array) -> MXTensor[Array]:
    """A block is its scale, then 16 bytes of which byte j holds elements j and j + 16."""
    blocks = np.asarray(stored).reshape(-1, _BLOCK_BYTES)
    data = np.empty((len(blocks), 2, 8), np.uint8)
    for start in range(0, len(blocks), _PIECE):
        piece = slice(start, start + _PIECE)
        two_bytes = np.ascontiguousarray(blocks[piece, 1:]).view("<u2")
        for half, nibbles in enumerate((two_bytes & 0x0F0F, two_bytes >> 4 & 0x0F0F)):
            data[piece, half] = (nibbles | nibbles >> 4).astype(np.uint8)
    rows, count = stored.shape[:-1], stored.shape[-1] // _BLOCK_BYTES
    scale = blocks[:, 0].copy()
    return MXTensor(data.reshape(*rows, 16 * count), scale.reshape(*rows, count), "e2m1")


def load_gguf(path: Path) -> dict[str, MXTensor[Array]]:
    """Any part of a split file stands for them all."""
    stored: dict[str, Array] = {}
    for part, reader in _open_all_parts(path).items():
        for tensor in reader.tensors:
            assert tensor.tensor_type == gguf.GGMLQuantizationType.MXFP4
            if stored.setdefault(tensor.name, tensor.data) is not tensor.data:
                raise ValueError(f"{part}: {tensor.name!r} is in an earlier part too")
    return {name: _convert(blocks) for name, blocks in stored.items()}
