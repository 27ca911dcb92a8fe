"""The sizes at which an Ascend kernel changes its behaviour."""

from dataclasses import dataclass

BLOCK_BYTES = 32
"""Data moves in whole blocks of this size."""
VECTOR_BYTES = 256
"""One repeat of a vector instruction computes this much."""
MAX_REPEATS = 255
"""An instruction's repeat count is one byte."""


@dataclass(frozen=True)
class Hardware:
    """By default a 910B, which has 40 or 48 vector cores."""

    core_counts: tuple[int, ...] = (40, 48)
    fast_memory: int = 192 * 1024

    @staticmethod
    def given(workers: int | None, fast_memory: int | None) -> "Hardware":
        usual = Hardware()
        counts = (workers,) if workers else usual.core_counts
        return Hardware(counts, fast_memory or usual.fast_memory)


def padded_length(length: int, itemsize: int) -> int:
    """The elements in a row once it is padded to whole blocks."""
    return length + -length % (BLOCK_BYTES // itemsize)
