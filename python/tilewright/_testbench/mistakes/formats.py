"""Numbers in the wrong type, rounded wrongly, or scaled wrongly."""

from collections.abc import Iterator

import numpy as np

from tilewright._adapter import NUMPY_DTYPES
from tilewright._testbench.guesses import ENOUGH, STRAYS, Cause, Prediction
from tilewright._testbench.raw_files import OTHER_HALF, rounded
from tilewright._testbench.samples import Sample
from tilewright._testbench.tolerance import SLACK_UNIT, Comparison, Exact, last_place, limits


def _other_half(sample: Sample) -> Iterator[Prediction]:
    op, name = sample.graded_op, "wrong 16-bit type"
    other = OTHER_HALF[op.dtype]
    inputs = {key: sample.inputs[key].view(NUMPY_DTYPES[other]) for key in op.streamed}
    misread = op.formula(op.decode(sample.inputs | inputs))
    ways: list[tuple[str, Exact, str | None]] = [("read", misread, None)]
    if op.result_file().dtype == op.dtype:
        ways += [("written", sample.exact, other), ("read and written", misread, other)]
    for verb, result, stored_as in ways:
        text = f"values are {verb} as {other}, but the files are {op.dtype}"
        yield Prediction(name, text, result, stored_as=stored_as, variant=verb)


def _through_float16(sample: Sample) -> Prediction:
    op = sample.graded_op
    narrowed = {key: rounded(sample.inputs[key], "float16") for key in op.streamed}
    return Prediction(
        "inputs cast to float16",
        f"the inputs pass through float16, which cannot hold every {op.dtype}",
        op.formula(op.decode(sample.inputs | narrowed)),
    )


def _roundings(exact: Exact, found: Comparison, stored: str) -> Iterator[Prediction]:
    if stored in OTHER_HALF:
        half = np.sign(exact.value) * last_place(exact.value, stored) / 2
        yield Prediction(
            "rounded toward zero",
            f"the cast to {stored} truncates, where it should round to nearest",
            Exact(exact.value - half, exact.slack),
        )
        return
    for dtype in OTHER_HALF:
        if (rounded(found.got, dtype) == found.got).all():
            yield Prediction(
                "result passes through 16 bits",
                f"the result is rounded to {dtype} before it is stored as {stored}",
                Exact(exact.value, exact.slack + last_place(exact.value, dtype) / 2),
            )


def _factor(exact: Exact, found: Comparison, stored: str) -> Iterator[Prediction]:
    probes, precision = found.probes(64), float(limits(stored).eps)
    factor = float(np.median(found.got.flat[probes] / found.want.flat[probes]))
    if np.isfinite(factor) and factor != 0 and abs(factor - 1) > 2 * precision:
        # The median carries the rounding of one element, which a short number would not have.
        for candidate in (float(f"{factor:.2g}"), factor):
            yield Prediction(
                "constant factor",
                f"the values are {candidate:.6g} times what they should be",
                Exact(exact.value * candidate, 2 * abs(candidate) * exact.slack),
            )


def wrong_formats(sample: Sample, found: Comparison) -> Iterator[Prediction]:
    exact, stored = sample.exact, sample.op.result_file().dtype
    if sample.op.dtype in OTHER_HALF:
        yield from _other_half(sample)
    if sample.op.dtype != "float16" and sample.graded_op.streamed:
        yield _through_float16(sample)
    if stored == "float16":
        tiny = np.abs(exact.value) < float(limits(stored).smallest_normal)
        yield Prediction(
            "subnormals flushed",
            "results below 2^-14, which float16 holds as subnormals, become zero",
            Exact(np.where(tiny, 0, exact.value), exact.slack),
        )
    if found.variety >= ENOUGH:
        yield from _roundings(exact, found, stored)
        yield from _factor(exact, found, stored)


def low_precision(sample: Sample, found: Comparison) -> Cause | None:
    """The order of a kernel's sum is unknown, so only the errors' size can point to 16 bits."""
    wrong = found.wrong
    relative = (found.got - found.want)[wrong] / found.want[wrong]
    scattered = wrong.mean() > 0.01 and (relative > 0).any() and (relative < 0).any()
    if not scattered or found.variety < ENOUGH or not np.median(np.abs(relative)) < 0.1:
        return None
    dtype = sample.op.dtype if sample.op.dtype in OTHER_HALF else "bfloat16"
    slack = sample.exact.slack / SLACK_UNIT * float(limits(dtype).eps) / 2
    if (found.error > found.allowed + slack).sum() > STRAYS * wrong.sum():
        return None
    return Cause(
        "16-bit arithmetic",
        "the errors are small and scattered, so a sum, a factor or a partial result "
        "is probably held in 16 bits",
    )
