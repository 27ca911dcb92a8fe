"""The MXFP4 and NVFP4 tensors of GGUF files. Importing this needs the gguf package."""

import math
import struct
from dataclasses import dataclass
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
from tilewright._checkpoint.layouts import (
    GGUF_LAYOUTS,
    MAX_MX_AXES,
    GGUFLayout,
    for_each_matrix,
    tensor_scale_shapes,
)
from tilewright._formats import FORMATS
from tilewright._mx import MXTensor
from tilewright._types import Array

MAX_ENTRIES = 1 << 15
"""The most metadata keys, and the most tensors.

GGUF stacks a layer's experts into one tensor, so the largest models have about 2000 tensors.
"""
MAX_STRINGS = 1 << 21
"""The most strings in one array, such as a vocabulary."""

_OLLAMA_MXFP4 = 4
"""A type that GGUF has retired, and that Ollama's first gpt-oss files use."""
_PIECE = 1 << 18
"""The bytes that are converted at once, few enough to stay in the cache."""


@dataclass(frozen=True)
class _Stored:
    file: Path
    name: str
    kind: int
    shape: tuple[int, ...]
    """Row-major, which is the reverse of the file's order."""
    content: Array
    """A flat array: the values of a float32 tensor, or the bytes of any other."""


class _Reader(gguf.GGUFReader):
    """The gguf package's reader, with limits.

    The original trusts every count in the file, and makes arrays for each token of a vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.stored: list[_Stored] = []
        super().__init__(path)

    def _require(self, end: int) -> None:
        if end > self.data.size:
            raise ValueError(f"truncated in its header, at byte {self.data.size}")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"expected a header of at most {MAX_HEADER_BYTES} bytes")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if dtype is np.uint64 and count > MAX_AXES:  # Only a shape has several uint64 values.
            raise ValueError(f"expected tensors of at most {MAX_AXES} axes, got {count}")
        self._require(offset + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Skips the arrays in the metadata, since we need none of them."""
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
        """Checks every tensor's shape and place in the file, and lists the tensors in `stored`."""
        end = 0
        for field in sorted(fields, key=lambda field: int(field.parts[-1][0])):
            *_, dims, (kind,), (offset,) = field.parts
            if fault := past_limits(field.name, dims.tolist()):
                raise ValueError(fault)
            shape = tuple(dims[::-1].tolist())
            if layout := GGUF_LAYOUTS.get(kind):
                if not 1 <= len(shape) <= MAX_MX_AXES or shape[-1] % layout.elements:
                    raise ValueError(
                        f"{field.name!r} must have 1 to {MAX_MX_AXES} axes and rows of whole "
                        f"blocks, got {list(shape)}"
                    )
                elements, nbytes = layout.elements, layout.nbytes
            else:  # A type that is newer than the package has no known size.
                elements, nbytes = gguf.GGML_QUANT_SIZES.get(kind, (1, 0))
            if int(offset) % int(self.alignment):
                raise ValueError(
                    f"{field.name!r} must start at a multiple of {self.alignment} bytes, "
                    f"got offset {offset}"
                )
            if (begin := int(start_offs) + int(offset)) < end:
                raise ValueError(f"{field.name!r} overlaps the tensor before it")
            end = begin + math.prod(shape) // elements * nbytes
            if end > self.data.size:
                raise ValueError(
                    f"truncated: {field.name!r} ends at byte {end}, "
                    f"but the file has {self.data.size}"
                )
            content = np.asarray(self.data[begin:end])
            if kind == gguf.GGMLQuantizationType.F32:
                content = content.view(np.dtype(np.float32).newbyteorder(self.byte_order))
            self.stored.append(_Stored(self._path, field.name, int(kind), shape, content))

    def number(self, key: str, default: int) -> Any:
        """Returns the number under `key`, `default` if it is absent, or None if it is no number."""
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


def _codes(groups: Array, layout: GGUFLayout) -> Array:
    """Reorders GGUF's nibbles so that neighbouring elements share a byte.

    GGUF keeps a block's first half in the low nibbles, and its second half in the high ones.
    """
    half_bytes = FORMATS[layout.format].block // 4
    data = np.empty((len(groups), layout.blocks, 2, half_bytes), np.uint8)
    step = _PIECE // layout.nbytes
    for start in range(0, len(groups), step):
        piece = slice(start, start + step)
        two_bytes = np.ascontiguousarray(groups[piece, layout.blocks :]).view("<u2")
        two_bytes = two_bytes.reshape(-1, layout.blocks, half_bytes)
        for half, nibbles in enumerate((two_bytes & 0x0F0F, two_bytes >> 4 & 0x0F0F)):
            data[piece, :, half] = (nibbles | nibbles >> 4).astype(np.uint8)
    return data


def _block_scales(groups: Array, layout: GGUFLayout) -> Array:
    scale = groups[:, : layout.blocks].copy()
    if FORMATS[layout.format].scale_type == "e4m3":  # GGUF's e4m3 has neither a NaN nor a sign.
        scale[scale == 0x7F] = 0
        scale &= 0x7F
    return scale


def _tensor_scale(weight: _Stored, tensors: dict[str, _Stored]) -> Array:
    rows, key = weight.shape[:-1], weight.name.removesuffix(".weight") + ".scale"
    float32 = gguf.GGMLQuantizationType.F32
    # Writers leave out a tensor scale of 1.
    stored = tensors.get(key) or _Stored(weight.file, key, float32, (), np.ones(1, np.float32))
    if stored.kind == float32:
        values = for_each_matrix(stored.content.reshape(stored.shape), rows)
        if values is not None:
            return values
    raise ValueError(
        f"{stored.file}: {key!r} (type {stored.kind} {list(stored.shape)}) must be F32 "
        f"{tensor_scale_shapes(rows)} to be the tensor scale of {weight.name!r} "
        f"{list(weight.shape)}"
    )


def _convert(weight: _Stored, tensors: dict[str, _Stored]) -> MXTensor[Array]:
    layout = GGUF_LAYOUTS[weight.kind]
    format, (*rows, k) = FORMATS[layout.format], weight.shape
    tensor_scale = _tensor_scale(weight, tensors) if format.has_tensor_scale else None
    groups = weight.content.reshape(-1, layout.nbytes)
    data = _codes(groups, layout).reshape(*rows, format.data_bytes(k))
    scale = _block_scales(groups, layout).reshape(*rows, format.block_count(k))
    return MXTensor(data, scale, layout.format, tensor_scale=tensor_scale)


def _require_known_type(stored: _Stored) -> None:
    if stored.kind not in gguf.GGML_QUANT_SIZES:
        what = "unknown to the installed gguf package"
        if stored.kind == _OLLAMA_MXFP4:
            what = "Ollama's own MXFP4; use a file that has the standard type, 39"
        raise ValueError(
            f"{stored.file}: holds no MX tensor that we can read; {stored.name!r} has type "
            f"{stored.kind}, which is {what}"
        )


def load_gguf(path: Path) -> dict[str, MXTensor[Array]]:
    """Loads the MX tensors of a GGUF file. Given any part of a split file, it loads all parts."""
    tensors: dict[str, _Stored] = {}
    for reader in _open_all_parts(path).values():
        for stored in reader.stored:
            if (first := tensors.setdefault(stored.name, stored)) is not stored:
                where = "twice" if first.file == stored.file else "in an earlier part too"
                raise ValueError(f"{stored.file}: {stored.name!r} is stored {where}")
    weights = [stored for stored in tensors.values() if stored.kind in GGUF_LAYOUTS]
    if not weights:  # An empty result must mean that the file has no MX tensor.
        for stored in tensors.values():
            _require_known_type(stored)
    return {weight.name: _convert(weight, tensors) for weight in weights}
