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
        variant="after a fixed length",
    )


def _origins(rows: int, rest: int, hardware: Hardware) -> dict[str, str]:
    """The usual ways to lose the last `rest` rows, each under a key that no shape changes."""
    origins = {}
    for cores in (count for count in hardware.core_counts if count < rows):
        if rest == rows % cores:
            origins[f"rest of {cores}"] = (
                f"what is left when {rows} are divided among {cores} cores"
            )
        elif rest == (rows - 1) % -(-rows // cores) + 1:
            origins[f"last of {cores}"] = f"the share of the last of {cores} cores"
    step = max(1 << rest.bit_length(), 8)
    if (rows - rest) % step == 0:
        origins["steps"] = f"what is left after whole steps of {step}"
    return origins


def _rows(wrong: Array, noun: str, fate: str, hardware: Hardware) -> Iterator[Region]:
    rows, runs = len(wrong), runs_of(np.flatnonzero(wrong_along(wrong, 0)))
    row = np.arange(rows).reshape(-1, *[1] * (wrong.ndim - 1))
    first, last = runs[0]
    period = last + 1
    if period_of(runs) == period:
        if first == 1 and period > 2:
            name = "first row of each core"
            text = (
                f"only the first {noun} of every {period} is right, "
                "as if a buffer or an offset were set once for each core or step"
            )
        else:
            name = "last step of each core"
            text = (
                "what would be each core's last step, "
                f"{the_last(period - first, noun)} of every {period}, {fate}"
            )
        yield Region(name, text, row % period >= first)
    origins = _origins(rows, rows - first, hardware)
    text = f"everything after {the_first(first, noun)} {fate}"
    if origins:
        text += f"; that is {', or '.join(list(origins.values())[:2])}"
    yield Region("last rows", text, row >= first, variant=" ".join(origins))


def regions(op: Graded, found: Comparison, hardware: Hardware) -> Iterator[Region]:
    values = found.got[found.wrong]
    is_blank = (values == 0).all() or (values.size > 1 and len(np.unique(values)) == 1)
    fate = "is never written" if is_blank else "is wrong"
    yield from _columns(found.wrong, op.result_file().itemsize, fate)
    yield from _rows(found.wrong, op.result_axes[0], fate, hardware)
