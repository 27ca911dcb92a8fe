"""Finds the shape and dtype under which a folder's inputs give its golden file.

The files record neither, and several readings can have the same sizes.
"""

import math
from collections.abc import Iterator
from pathlib import Path

from tilewright._testbench.folders import read_sample
from tilewright._testbench.operators.base import Graded, Shape
from tilewright._testbench.raw_files import size_of
from tilewright._testbench.samples import Sample
from tilewright._testbench.tolerance import Comparison, compare
from tilewright._testbench.wording import commas

_BYTES_TO_TRY = 2**28
"""The search only improves a message, so it gives up once it has read this much."""


def compare_golden(sample: Sample, folder: Path) -> Comparison:
    """The golden file is judged like any kernel's result, since a script in float32 may make it."""
    file = sample.op.result_file()
    return compare(file.read(folder / file.name), sample.exact.value, sample.allowed)


def _readings(kind: type[Graded], folder: Path) -> Iterator[Graded]:
    """Those that the files' sizes suggest."""
    for dtype in kind.dtypes:
        unit = kind((2,) * len(kind.axes.split(",")), dtype)
        files = {name: file for name, file in unit.files().items() if not file.optional}
        elements = {
            name: (size_of(folder / file.name) or 0) // file.itemsize
            for name, file in (files | {"golden": unit.result_file()}).items()
        }
        if all(elements.values()) and sum(elements.values()) <= _BYTES_TO_TRY:
            yield from (kind(shape, dtype) for shape in kind.shapes_for(elements))


def fitting_hint(kind: type[Graded], folder: Path, stated: Shape | None) -> str:
    """The end of a message, or nothing if no reading fits."""

    def distance(op: Graded) -> float:
        if stated is None or len(stated) != len(op.shape):
            return 0
        pairs = zip(sorted(op.shape), sorted(stated), strict=True)
        return sum(abs(math.log((ours + 1) / (theirs + 1))) for ours, theirs in pairs)

    budget = _BYTES_TO_TRY
    for op in sorted(_readings(kind, folder), key=distance):
        try:
            sample = read_sample(op, folder)
        except ValueError:
            continue
        if not compare_golden(sample, folder).wrong.any():
            dtype = f" --dtype {op.dtype}" if len(kind.dtypes) > 1 else ""
            return f"; the folder fits --shape {commas(op.shape)}{dtype}"
        budget -= sum(array.nbytes for array in sample.inputs.values())
        if budget < 0:
            break
    return ""
