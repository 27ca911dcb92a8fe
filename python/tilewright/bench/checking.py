"""Whether the result that was timed is right."""

from typing import NamedTuple

import numpy as np

from tilewright._adapter import to_numpy
from tilewright._testbench.raw_files import doubles
from tilewright._testbench.tolerance import SLACK_UNIT, compare, last_place
from tilewright._types import Array, Tensor


class Reference(NamedTuple):
    """A float64 result, and for each element the sum of its terms' magnitudes."""

    value: Array
    magnitude: Array

    @staticmethod
    def from_pairs(pairs: bytes, shape: tuple[int, ...]) -> "Reference":
        both = np.frombuffer(pairs, np.float64).reshape(*shape, 2)
        return Reference(both[..., 0], both[..., 1])


def is_close(got: Array, want: Reference, slack: float = SLACK_UNIT) -> bool:
    """An element may be off by a last place of its dtype, and by `slack` times its magnitude.

    There is no floor, so small values are judged as strictly as large ones.
    """
    value = doubles(want.value)
    allowed = last_place(value, got.dtype.name) + slack * want.magnitude
    return not compare(got, value, np.where(np.isfinite(allowed), allowed, 0)).wrong.any()


def matches(result: Tensor, pairs: bytes, slack: float = SLACK_UNIT) -> bool:
    """`pairs` come from one of the extension's references."""
    got = to_numpy(result)
    return is_close(got, Reference.from_pairs(pairs, got.shape), slack)
