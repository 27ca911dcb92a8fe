"""Tries the usual mistakes on a wrong result, and names one that fits.

The strongest evidence wins. In order, a mistake may predict the whole result, predict every wrong
element, cover the place of the errors, predict some of them, or merely match their size.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tilewright._adapter import NUMPY_DTYPES
from tilewright._testbench.guesses import ENOUGH, STRAYS, Cause, Prediction, Region
from tilewright._testbench.hardware import Hardware
from tilewright._testbench.mistakes import edges, formats, layouts, sums
from tilewright._testbench.samples import Sample
from tilewright._testbench.tolerance import Comparison, allowed_error, compare
from tilewright._types import Array

_LARGE = 2**21
"""Each guess costs a whole reference, so above this many inputs most are tried on a part."""


def _of_arithmetic(sample: Sample, found: Comparison) -> Iterator[Prediction | Region]:
    yield from sample.graded_op.mistakes(sample.inputs, sample.values)
    yield from sums.wrong_coverage(sample, found)
    yield from formats.wrong_formats(sample, found)


def _of_place(
    sample: Sample, found: Comparison, hardware: Hardware
) -> Iterator[Prediction | Region]:
    yield from layouts.padded_rows(sample)
    yield from layouts.misplaced(sample, found)
    yield from edges.regions(sample.graded_op, found, hardware)


def _contradictions(guess: Prediction, result: Array) -> tuple[Array, Array]:
    """The elements that differ from the prediction, and those of which it says anything."""
    dtype = guess.stored_as or result.dtype.name
    allowed = allowed_error(guess.result, dtype)
    differs = compare(result.view(NUMPY_DTYPES[dtype]), guess.result.value, allowed).wrong
    known = ~np.isnan(guess.result.value) if guess.has_gaps else np.ones(result.shape, bool)
    return differs & known, known


def _covers(region: Region, wrong: Array) -> bool:
    mask = np.broadcast_to(region.mask, wrong.shape)
    return not (wrong & ~mask).any() and wrong.sum() > mask.sum() / 2 and not mask.all()


def _is_one_of_several(guess: Prediction, sample: Sample, explained: Array, differs: Array) -> bool:
    """Whether the result is as predicted wherever this mistake would show at all."""
    if explained.sum() < ENOUGH or guess.has_gaps or guess.stored_as:
        return False
    shows, _ = _contradictions(guess, sample.golden)
    return bool(shows.sum() >= ENOUGH and (differs & shows).sum() <= STRAYS * shows.sum())


def _with_remainder(cause: Cause, unexplained: Array) -> Cause:
    text = f"{cause.text}; {unexplained.sum()} of the wrong elements have another cause"
    return Cause(cause.name, text, variant="in part")


def _unwritten_part(sample: Sample, found: Comparison, hardware: Hardware) -> Cause | None:
    """Among other errors, the zeros alone may lie along an edge."""
    zeros = replace(found, wrong=found.wrong & (found.got == 0))
    if zeros.wrong.sum() >= ENOUGH:
        for region in edges.regions(sample.graded_op, zeros, hardware):
            if _covers(region, zeros.wrong):
                return _with_remainder(region, found.wrong & ~zeros.wrong)
    return None


def _best(
    guesses: Iterable[Prediction | Region], sample: Sample, result: Array, found: Comparison
) -> Cause | None:
    wrong, is_varied = found.wrong, found.variety >= ENOUGH // 2
    nearly: dict[int, Cause] = {}
    where_wrong: list[Cause] = []
    by_place: list[Cause] = []
    in_part: list[Cause] = []
    for guess in guesses:
        cause = Cause(guess.name, guess.text, variant=guess.variant)
        if isinstance(guess, Region):
            by_place += [cause] if _covers(guess, wrong) else []
            continue
        differs, known = _contradictions(guess, result)
        judged, explained = (wrong & known).sum(), wrong & known & ~differs
        if judged < wrong.sum() / 4:
            continue
        if not differs.any():
            return cause
        if differs.sum() <= STRAYS * judged:
            nearly.setdefault(differs.sum(), cause)
        elif is_varied and explained.sum() >= (1 - STRAYS) * judged:
            where_wrong.append(replace(cause, text=f"where the result is wrong, {cause.text}"))
        elif _is_one_of_several(guess, sample, explained, differs):
            in_part.append(_with_remainder(cause, wrong & ~explained))
    return nearly[min(nearly)] if nearly else next(iter(where_wrong + by_place + in_part), None)


def _best_in_part(sample: Sample, result: Array, found: Comparison) -> Cause | None:
    first = tuple(map(int, np.unravel_index(found.wrong.argmax(), result.shape)))
    op, inputs, window = sample.graded_op.part(sample.inputs, first)
    part, result = Sample(op, inputs), np.ascontiguousarray(result[window])
    found = compare(result, part.exact.value, part.allowed)
    cause = _best(_of_arithmetic(part, found), part, result, found) if found.wrong.any() else None
    tried = " and ".join(
        f"{axis}s {along.start} to {along.start + size - 1}"
        for axis, along, size in zip(op.result_axes, window, result.shape, strict=False)
        if along.start is not None
    )
    return cause and replace(cause, text=f"{cause.text} (tried on {tried})")


def name_cause(
    sample: Sample, result: Array, found: Comparison, hardware: Hardware
) -> Cause | None:
    if not found.got.any():
        return Cause("all zeros", "the whole result is zero, as if nothing had been written")
    with np.errstate(all="ignore"):
        cause, guesses = None, _of_place(sample, found, hardware)
        if sum(array.size for array in sample.inputs.values()) > _LARGE:
            cause = _best_in_part(sample, result, found)
        else:
            guesses = itertools.chain(_of_arithmetic(sample, found), guesses)
        return (
            cause
            or _best(guesses, sample, result, found)
            or _unwritten_part(sample, found, hardware)
            or formats.low_precision(sample, found)
        )
