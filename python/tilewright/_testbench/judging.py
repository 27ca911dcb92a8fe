"""The verdict on one result, and the diagnosis of a wrong one."""

from dataclasses import asdict, dataclass, field

import numpy as np

from tilewright._testbench.guesses import Cause
from tilewright._testbench.hardware import BLOCK_BYTES, Hardware
from tilewright._testbench.locating import TOO_LARGE, TOO_SMALL, WRONG_SIGN, classify, locate
from tilewright._testbench.mistakes import name_cause
from tilewright._testbench.mistakes.flags import name_flag_cause
from tilewright._testbench.operators.base import Graded
from tilewright._testbench.raw_files import doubles
from tilewright._testbench.samples import Sample
from tilewright._testbench.standards import Figure, measure
from tilewright._testbench.tolerance import Comparison, compare
from tilewright._testbench.wording import counted
from tilewright._testbench.workers import place
from tilewright._types import Array


@dataclass(frozen=True)
class Rules:
    standard: str | None = None
    """One of CANN's, in place of our own tolerance."""
    hardware: Hardware = field(default_factory=Hardware)
    shows_plan: bool = False


@dataclass
class Verdict:
    passed: bool
    summary: str
    details: dict[str, object] = field(default_factory=dict)
    """Everything, for JSON."""
    lines: list[tuple[str, str]] = field(default_factory=list)
    """The same for people, each with a label."""
    cause: Cause | None = None
    comparison: Comparison | None = None
    figures: list[Figure] = field(default_factory=list)


def non_finite_masks(sample: Sample) -> list[Array]:
    return [~np.isfinite(doubles(tensor)) for tensor in sample.inputs.values()]


def judge_flag(sample: Sample, got: float) -> Verdict:
    files, findings, masks = sample.op.files(), [], non_finite_masks(sample)
    for (name, values), mask in zip(sample.inputs.items(), masks, strict=True):
        if mask.any():
            first = int(mask.argmax())
            found = {"non_finite": int(mask.sum()), "first": first, "value": float(values[first])}
            findings.append({"file": files[name].name, **found})
    want = float(bool(findings))
    text = "; ".join(
        "{file} has {non_finite} non-finite, the first at [{first}]: {value}".format(**finding)
        for finding in findings
    )
    text = text or f"every value in {counted(len(files), 'file')} is finite"
    summary = (
        f"flag {want}: {text}" if got == want else f"got flag {got:.9g}, want {want:g}: {text}"
    )
    return Verdict(got == want, summary, {"flag": want, "actual": got, "files": findings})


def summarise(found: Comparison) -> Verdict:
    wrong, largest = int(found.wrong.sum()), float(found.error.max(initial=0))
    summary, worst = f"{wrong} of {counted(found.got.size, 'element')} wrong", None
    with np.errstate(all="ignore"):
        shares = np.where(found.error == 0, 0, found.error / found.allowed)
    used = float(shares.max(initial=0))
    if wrong:
        at = tuple(map(int, np.unravel_index(shares.argmax(), shares.shape)))
        got, want, allowed = (float(part[at]) for part in (found.got, found.want, found.allowed))
        worst = {"position": at, "got": got, "want": want, "allowed": allowed}
        summary += (
            f"; the worst is at {list(at)}: got {got:.9g}, want {want:.9g}, "
            f"allowed error {allowed:.3g}"
        )
    else:
        summary += f"; the largest error is {largest:.3g}"
    details = {"elements": found.got.size, "wrong": wrong, "largest_error": largest}
    details |= {"largest_error_over_allowed": used}
    return Verdict(wrong == 0, summary, {**details, "worst": worst}, comparison=found)


def apply_standard(verdict: Verdict, standard: str, result: Array, golden: Array) -> None:
    """The standard decides. Our own finding stays in view, since a standard can pass all zeros."""
    figures = measure(standard, result, golden)
    passed = all(figure.met for figure in figures)
    verdict.figures = figures
    verdict.lines += [(standard, str(figure)) for figure in figures]
    if not (passed and verdict.passed):
        verdict.lines.append(("our rule", verdict.summary))
    missed = ", ".join(figure.name for figure in figures if not figure.met)
    verdict.summary = f"meets {standard}" if passed else f"does not meet {standard}: {missed}"
    verdict.passed = passed
    reported = [asdict(figure) | {"met": figure.met} for figure in figures]
    verdict.details["standard"] = {"name": standard, "passed": passed, "figures": reported}


def judge(sample: Sample, result: Array, rules: Rules, golden: Array | None = None) -> Verdict:
    """Our own rule compares with the float64 result, and a standard with the golden file."""
    if not isinstance(sample.op, Graded):
        return judge_flag(sample, float(result[0]))
    verdict = summarise(compare(result, sample.exact.value, sample.allowed))
    if rules.standard:
        apply_standard(verdict, rules.standard, result, sample.golden if golden is None else golden)
    return verdict


def find_cause(verdict: Verdict, sample: Sample, result: Array, rules: Rules) -> None:
    if verdict.comparison is None:
        observed = [(list(sample.inputs.values()), float(result[0]))]
        verdict.cause = name_flag_cause(observed, sample.op.dtype, rules.hardware)
    elif verdict.comparison.wrong.any():
        verdict.cause = name_cause(sample, result, verdict.comparison, rules.hardware)


def _describe_flag(verdict: Verdict, sample: Sample) -> list[Array]:
    masks = non_finite_masks(sample)
    for file, mask in zip(sample.op.files().values(), masks, strict=True):
        if mask.any():
            (ranges,) = locate(mask, (file.name,))
            whole = len(mask) - len(mask) % (BLOCK_BYTES // file.itemsize)
            note = "" if mask[:whole].any() else ", in a partial 32-byte block"
            label = "missed" if verdict.details["actual"] == 0 else "where"
            verdict.lines.append((label, f"{file.name}: {ranges}{note}"))
    if not verdict.lines:
        largest = max(np.abs(doubles(tensor)).max(initial=0) for tensor in sample.inputs.values())
        verdict.lines.append(("values", f"the largest magnitude is {largest:.6g}"))
    return masks


def _describe_elements(verdict: Verdict, sample: Sample, found: Comparison) -> None:
    axes = sample.graded_op.result_axes
    where, kinds = locate(found.wrong, axes), classify(sample, found)
    verdict.lines += [(f"{ranges.axis}s", str(ranges)) for ranges in where]
    counts = {kind: int(mask.sum()) for kind, mask in kinds.items()}
    listed = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    verdict.lines.append(("values", f"all {next(iter(kinds))}" if len(kinds) == 1 else listed))
    # Zeros or NaNs among other errors are often a bug of their own, with a place of its own.
    apart = {
        kind: locate(mask, axes)
        for kind, mask in kinds.items()
        if len(kinds) > 1 and kind not in (WRONG_SIGN, TOO_LARGE, TOO_SMALL)
    }
    for kind, places in apart.items():
        text = "; ".join(f"{ranges.axis}s {ranges}" for ranges in places)
        verdict.lines.append(("", f"{kind}: {text}"))
    verdict.details |= {
        "where": list(map(asdict, where)),
        "values": counts,
        "where_by_value": {kind: list(map(asdict, places)) for kind, places in apart.items()},
    }


def describe(verdict: Verdict, sample: Sample, rules: Rules) -> None:
    """Adds where the result is wrong, if it is."""
    found = verdict.comparison
    wrong: Array | list[Array]
    if found is None and not verdict.passed:
        wrong = _describe_flag(verdict, sample)
        if not any(mask.any() for mask in wrong):
            return
    elif found is not None and found.wrong.any():
        wrong = found.wrong
        _describe_elements(verdict, sample, found)
    else:
        return
    if rules.shows_plan:
        placement = place(sample, wrong, rules.hardware)
        verdict.lines.append(("plan", str(placement)))
        verdict.details["plan"] = asdict(placement)
