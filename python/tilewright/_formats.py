"""The extension's table of block-scaled formats, and the sizes that follow from a row of it."""

from typing import Literal, NamedTuple, TypeAlias

from tilewright import _core

Format: TypeAlias = Literal["e4m3", "e5m2", "e2m1", "nvfp4"]


class FormatDescription(NamedTuple):
    """The fields are those of `mx::Format` in C++. A length `k` may be symbolic."""

    name: Format
    bits: int
    block: int
    scale_type: Literal["e8m0", "e4m3"]
    has_tensor_scale: bool
    allows_partial_block: bool

    @property
    def bits_per_value(self) -> float:
        """With its share of the block's scale."""
        return self.bits + 8 / self.block

    def elements_in(self, data_bytes: int) -> int:
        return data_bytes * (8 // self.bits)

    def data_bytes(self, k: int) -> int:
        per_byte = self.elements_in(1)
        return (k + per_byte - 1) // per_byte

    def block_count(self, k: int) -> int:
        return (k + self.block - 1) // self.block

    def row_bytes(self, k: int) -> int:
        """What the elements of a row and their block scales take together."""
        return self.data_bytes(k) + self.block_count(k)


FORMATS: dict[str, FormatDescription] = {
    row["name"]: FormatDescription(**row) for row in _core.mx_formats()
}


def describe(format: object, caller: str = "MXTensor") -> FormatDescription:
    if not isinstance(format, str) or format not in FORMATS:
        names = ", ".join(f"'{name}'" for name in FORMATS)
        raise ValueError(f"{caller}: format must be one of {names}, got {format!r}")
    return FORMATS[format]
