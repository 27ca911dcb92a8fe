"""Judging a result element by element."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tilewright._types import Array


class Reference(NamedTuple):
    """A float64 result, and for each element the sum of its terms' magnitudes."""

    value: Array
    magnitude: Array

    @staticmethod
    def from_pairs(pairs: bytes, shape: tuple[int, ...]) -> "Reference":
        both = np.frombuffer(pairs, np.float64).reshape(*shape, 2)
        return Reference(both[..., 0], both[..., 1])


@dataclass(frozen=True)
class Tolerance:
    """What an element may be off by: so much of max(1, |want|), plus so many last places there."""

    relative: float = 0
    places: int = 0


@dataclass(frozen=True)
class Miss:
    position: tuple[int, ...]
    got: float
    want: float
    allowed: float


@dataclass(frozen=True)
class Comparison:
    elements: int
    wrong: int
    largest_error: float
    worst: Miss | None


def _last_place(magnitude: Array, like: Array) -> Array:
    info = ml_dtypes.finfo(like.dtype)  # type: ignore[no-untyped-call]
    _, exponent = np.frexp(np.maximum(magnitude, float(info.smallest_normal)))
    result: Array = np.ldexp(float(info.eps), exponent - 1)
    return result


def compare(
    result: Array, golden: Array, tolerance: Tolerance, magnitude: Callable[[], Array]
) -> Comparison:
    """A NaN or an Inf passes only where both sides have the same one.

    Beyond `tolerance`, an element may be off by one last place of the result's dtype and by
    2^-22 * `magnitude()`. That needs the slow reference, so it is called only if it matters.
    """
    with np.errstate(all="ignore"):
        got, want = result.astype(np.float64), golden.astype(np.float64)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        error = np.where(same, 0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))
        size = np.where(np.isfinite(want), np.abs(want), 0)
        scale = np.maximum(size, 1)
        allowed = tolerance.relative * scale + tolerance.places * _last_place(scale, result)
        allowed += _last_place(size, result)
        if (np.isfinite(error) & (error > allowed)).any():
            allowed += 2.0**-22 * np.nan_to_num(magnitude(), nan=0, posinf=0)
        wrong = int((error > allowed).sum())
        worst = None
        if wrong:
            at = np.unravel_index(np.argmax(error / allowed), error.shape)
            worst = Miss(tuple(map(int, at)), float(got[at]), float(want[at]), float(allowed[at]))
    return Comparison(result.size, wrong, float(error.max(initial=0)), worst)
