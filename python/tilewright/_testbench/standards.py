"""The rules by which CANN's contributors are judged. Each compares with the golden file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright._testbench.raw_files import doubles
from tilewright._testbench.tolerance import last_place
from tilewright._types import Array

_THRESHOLD = {"float32": 2.0**-13, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_OPBASE_CEILING = {"float32": 0.01, "float16": 0.1, "bfloat16": 0.1}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    bound: str
    """How `value` must relate to `limit`: "at least", "at most" or "under"."""
    limit: float

    @property
    def met(self) -> bool:
        if self.bound == "at least":
            return self.value >= self.limit
        return self.value < self.limit if self.bound == "under" else self.value <= self.limit

    @property
    def strain(self) -> float:
        """It grows as the figure gets worse."""
        return -self.value if self.bound == "at least" else self.value / (self.limit or 1)

    def __str__(self) -> str:
        text = f"{self.name} {self.value:.6g}, must be {self.bound} {self.limit:.6g}"
        return text if self.met else f"{text}: NOT MET"


def _share(chosen: Array, if_empty: float) -> float:
    return float(chosen.mean()) if chosen.size else if_empty


def _opbase(got: Array, golden: Array, dtype: str) -> list[Figure]:
    error, threshold = np.abs(got - golden), _THRESHOLD[dtype]
    matching = _share(error <= threshold * (1 + np.abs(golden)), if_empty=1)
    ceiling = _OPBASE_CEILING[dtype]
    if error.size:
        ceiling = max(ceiling, 32 * float(last_place(golden[[error.argmax()]], dtype)[0]))
    return [
        Figure("share that matches", matching, "at least", 0.99),
        Figure("largest error", float(error.max(initial=0)), "at most", ceiling),
    ]


def _mere(got: Array, golden: Array, dtype: str) -> list[Figure]:
    relative, threshold = np.abs(got - golden) / (np.abs(golden) + 1e-7), _THRESHOLD[dtype]
    return [
        Figure("mean relative error", _share(relative, if_empty=0), "under", threshold),
        Figure("largest relative error", float(relative.max(initial=0)), "under", 10 * threshold),
    ]


def _msopst(got: Array, golden: Array, dtype: str) -> list[Figure]:
    error = np.abs(got - golden)
    relative = error / (np.maximum(np.abs(got), np.abs(golden)) + 1e-9)
    wrong = (error > 0.01) & (relative > 0.01)
    worst = float(relative[wrong].max(initial=0))
    return [
        Figure("share that is wrong", _share(wrong, if_empty=0), "at most", 0.05),
        Figure("their largest relative error", worst, "under", 0.1),
    ]


STANDARDS: dict[str, Callable[[Array, Array, str], list[Figure]]] = {
    "opbase": _opbase,
    "mere": _mere,
    "msopst": _msopst,
}


def measure(standard: str, result: Array, golden: Array) -> list[Figure]:
    """NaN and Inf are compared apart, and must be the same on both sides."""
    got, want = doubles(result).ravel(), doubles(golden).ravel()
    finite = np.isfinite(got) & np.isfinite(want)
    figures = STANDARDS[standard](got[finite], want[finite], result.dtype.name)
    if not finite.all():
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        figures.append(Figure("NaN or Inf that differ", int((~same & ~finite).sum()), "at most", 0))
    return figures
