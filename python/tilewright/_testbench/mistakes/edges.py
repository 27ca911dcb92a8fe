"""Mistakes that show by where the errors lie: at the edge of a block, a step or a core."""

from collections.abc import Iterator

import numpy as np

from tilewright._testbench.guesses import Region
from tilewright._testbench.hardware import BLOCK_BYTES, VECTOR_BYTES, Hardware, padded_length
from tilewright._testbench.locating import period_of, runs_of, wrong_along
from tilewright._testbench.operators.base import Graded
from tilewright._testbench.tolerance import Comparison
from tilewright._testbench.wording import counted, the_first, the_last
from tilewright._types import Array


def _columns(wrong: Array, itemsize: int, fate: str) -> Iterator[Region]:
    cols = wrong.shape[-1]
    column = np.arange(cols)
    rests = {
        f"{size}-byte {unit}": cols % (size // itemsize)
        for size, unit in [(BLOCK_BYTES, "blocks"), (VECTOR_BYTES, "vectors")]
    }
    for rest in sorted(set(rests.values()) - {0}):
        units = " or ".join(unit for unit in rests if rests[unit] == rest)
        yield Region(
            "end of the row",
            f"what is left of a row after its whole {units}, {the_last(rest, 'column')}, {fate}",
            column >= cols - rest,
        )
    if spare := padded_length(cols, itemsize) - cols:
        starts = np.broadcast_to(column < spare, wrong.shape).copy()
        starts.reshape(-1, cols)[0] = False
        yield Region(
            "row overruns the next",
            f"a row's last 32-byte block is written whole, over {counted(spare, 'element')} "
            "of the next row",
            starts,
        )
    first = int(wrong_along(wrong, wrong.ndim - 1).argmax())
    yield Region(
        "end of the row",
        f"everything after the first {first * itemsize} bytes of a row {fate}",
        column >= first,
    )


def _rows(wrong_rows: Array, noun: str, fate: str, hardware: Hardware) -> Iterator[Region]:
    rows = len(wrong_rows)
    row, runs = np.arange(rows), runs_of(np.flatnonzero(wrong_rows))
    first, rest = runs[0][0], rows - runs[0][0]
    if period := period_of(runs):
        width = runs[0][1] + 1 - first
        if first + width == period:
            text = f"{the_last(width, noun)} of every {period}, as in each core's last step, {fate}"
            yield Region("last step of each core", text, row % period >= first)
    reasons = []
    if cores := [str(count) for count in hardware.core_counts if rest == rows % count]:
        reasons.append(f"what is left when {rows} are divided among {' or '.join(cores)} cores")
    elif cores := [str(n) for n in hardware.core_counts if rest == (rows - 1) % -(-rows // n) + 1]:
        reasons.append(f"the share of the last of {' or '.join(cores)} cores")
    step = max(1 << rest.bit_length(), 8)
    if first % step == 0:
        reasons.append(f"what is left after whole steps of {step}")
    reason = f"; that is {', or '.join(reasons)}" if reasons else ""
    text = f"everything after {the_first(first, noun)} {fate}{reason}"
    yield Region("last rows", text, row >= first)


def regions(op: Graded, found: Comparison, hardware: Hardware) -> Iterator[Region]:
    wrong, values = found.wrong, found.got[found.wrong]
    is_blank = (values == 0).all() or (values.size > 1 and len(np.unique(values)) == 1)
    fate = "is never written" if is_blank else "is wrong"
    yield from _columns(wrong, op.result_file().itemsize, fate)
    for region in _rows(wrong_along(wrong, 0), op.result_axes[0], fate, hardware):
        yield Region(region.name, region.text, region.mask.reshape(-1, *[1] * (wrong.ndim - 1)))
