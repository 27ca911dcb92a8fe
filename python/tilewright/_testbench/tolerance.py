"""How far an honest result may lie from the float64 one.

An honest kernel sums in float32, in any order, and rounds once. So an element may be off by the
*slack* of its sum, and then by half a last place of its dtype. Nothing here has a floor at 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tilewright._adapter import NUMPY_DTYPES
from tilewright._testbench.raw_files import doubles, rounded
from tilewright._types import Array

SLACK_UNIT = 2.0**-22
_SMALLEST_FLOAT32 = 2.0**-126  # Hardware may flush what is smaller.


class Exact(NamedTuple):
    """A float64 result, and how far float32 arithmetic may stray from each element."""

    value: Array
    slack: Array

    def rearranged(self, move: Callable[[Array], Array]) -> "Exact":
        return Exact(move(self.value), move(self.slack))


def slack_of_sum(magnitude: Array, terms: int | Array) -> Array:
    """`magnitude` is the sum of the terms' absolute values.

    Each addition rounds by at most 2^-24 of the magnitude, and independent roundings add up as the
    root of their number. Four times that is a strict bound up to 23 terms, and about seven standard
    deviations beyond.
    """
    slack: Array = SLACK_UNIT * (1 + np.sqrt(terms)) * magnitude
    return slack


def one_way_losses(sizes: Array, magnitude: Array, axis: int) -> Array:
    """What each term adds to the slack because its rounding is not independent of the others'.

    That holds for a term that is too small to move its sum, and for one that repeats the term
    before it along `axis`. `sizes` are the terms' absolute values, and `magnitude` is their sums'.
    """
    rounding = magnitude * 2.0**-24
    one_way = (sizes <= rounding) | (np.diff(sizes, axis=axis, prepend=np.nan) == 0)
    losses: Array = np.minimum(sizes, rounding) * one_way
    return losses


def limits(dtype: str) -> "np.finfo[np.floating]":
    info: np.finfo[np.floating] = ml_dtypes.finfo(NUMPY_DTYPES[dtype])  # type: ignore[no-untyped-call]
    return info


def last_place(size: Array, dtype: str) -> Array:
    """The spacing of the dtype's values around each of the float64 `size`."""
    info, exponent_bits = limits(dtype), np.uint64(0x7FF << 52)
    normal = np.maximum(np.abs(size), float(info.smallest_normal))
    spacing: Array = (normal.view(np.uint64) & exponent_bits).view(np.float64) * float(info.eps)
    return spacing


def allowed_error(exact: Exact, dtype: str) -> Array:
    """Zero where the result is NaN or Inf, which only the same value matches."""
    with np.errstate(all="ignore"):
        slack = exact.slack + _SMALLEST_FLOAT32
        allowed = slack + last_place(np.abs(exact.value) + slack, dtype) / 2
    return np.where(np.isfinite(allowed), allowed, 0)


@dataclass(frozen=True)
class Comparison:
    """Float64 arrays in the golden file's shape."""

    got: Array
    want: Array
    error: Array
    allowed: Array
    wrong: Array

    def probes(self, count: int) -> Array:
        """The flat positions of some finite wrong elements, spread over all of them."""
        wrong = np.flatnonzero(self.wrong & np.isfinite(self.error))
        chosen: Array = wrong[np.linspace(0, wrong.size - 1, min(count, wrong.size), dtype=int)]
        return chosen

    @cached_property
    def variety(self) -> int:
        """The distinct values among the wrong elements, up to a few dozen."""
        return len(np.unique(self.got.flat[self.probes(64)]))


def compare(result: Array, want: Array, allowed: Array) -> Comparison:
    got = doubles(result)
    with np.errstate(all="ignore"):
        error = np.abs(got - want)
    if not np.isfinite(error).all():
        # A value beyond the dtype's range is rightly stored as Inf.
        stored = doubles(rounded(want, result.dtype.name))
        same = (got == stored) | (np.isnan(got) & np.isnan(want))
        error = np.where(np.isfinite(error), error, np.where(same, 0, np.inf))
    return Comparison(got, want, error, allowed, error > allowed)
