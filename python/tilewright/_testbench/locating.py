"""Where a result's wrong elements lie, and what they hold."""

from dataclasses import dataclass

import numpy as np

from tilewright._testbench.samples import Sample
from tilewright._testbench.tolerance import Comparison
from tilewright._types import Array

WRONG_SIGN, TOO_LARGE, TOO_SMALL = "of the wrong sign", "too far from zero", "too near zero"
_RANGES_SHOWN = 4


def runs_of(indices: Array) -> list[tuple[int, int]]:
    """The first and last of each run in sorted, distinct indices."""
    if indices.size == 0:
        return []
    breaks = np.flatnonzero(np.diff(indices) > 1)
    firsts, lasts = indices[np.r_[0, breaks + 1]], indices[np.r_[breaks, -1]]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def period_of(runs: list[tuple[int, int]]) -> int | None:
    """The distance between runs that repeat evenly."""
    widths, gaps = {last - first for first, last in runs}, set(np.diff([run[0] for run in runs]))
    return int(gaps.pop()) if len(runs) > 2 and len(widths) == len(gaps) == 1 else None


def runs_text(runs: list[tuple[int, int]]) -> str:
    parts = [f"{first}" if first == last else f"{first} to {last}" for first, last in runs]
    if len(runs) <= _RANGES_SHOWN:
        return ", ".join(parts)
    if period := period_of(runs):
        return f"{parts[0]}, {parts[1]}, and so on every {period}, up to {runs[-1][1]}"
    return ", ".join([*parts[: _RANGES_SHOWN - 1], "...", parts[-1]])


@dataclass(frozen=True)
class AxisRanges:
    """The indices along one axis at which some element is wrong."""

    axis: str
    size: int
    ranges: list[tuple[int, int]]

    def __str__(self) -> str:
        count = sum(last + 1 - first for first, last in self.ranges)
        if count == self.size:
            return f"all {self.size}" if self.size > 1 else "0 (the only one)"
        (first, last), *others = self.ranges
        which = "the last " if last == self.size - 1 else "the first " if first == 0 else ""
        return f"{runs_text(self.ranges)} ({'' if others else which}{count} of {self.size})"


def wrong_along(wrong: Array, axis: int) -> Array:
    """Whether each index along `axis` has a wrong element."""
    found: Array = np.asarray(
        wrong.any(tuple(other for other in range(wrong.ndim) if other != axis))
    )
    return found


def locate(wrong: Array, axes: tuple[str, ...]) -> list[AxisRanges]:
    return [
        AxisRanges(name, wrong.shape[axis], runs_of(np.flatnonzero(wrong_along(wrong, axis))))
        for axis, name in enumerate(axes)
    ]


def classify(sample: Sample, found: Comparison) -> dict[str, Array]:
    """A mask for each kind of wrong element that occurs. Every wrong element is in exactly one."""
    got, want = found.got[found.wrong], found.want[found.wrong]
    kinds = {"zero": got == 0, "NaN": np.isnan(got), "Inf": np.isinf(got)}
    for name in sample.graded_op.streamed:
        if sample.inputs[name].shape == found.got.shape:
            copied = got == sample.values[name][found.wrong]
            if copied.mean() > 0.25:  # A few may be equal by chance.
                kinds[f"a copy of {name}"] = copied
    if (got == got[0]).all() and (want != want[0]).any():
        kinds[f"equal to {got[0]:.6g}"] = got == got[0]
    kinds["finite, where they should not be"] = ~np.isfinite(want)
    kinds[WRONG_SIGN] = np.sign(got) * np.sign(want) < 0
    kinds[TOO_LARGE] = np.abs(got) > np.abs(want)
    kinds[TOO_SMALL] = np.ones(got.shape, bool)

    masks, left = {}, np.ones(got.shape, bool)
    for kind, members in kinds.items():
        if (members & left).any():
            masks[kind] = np.zeros(found.wrong.shape, bool)
            masks[kind][found.wrong] = members & left
        left &= ~members
    return masks
