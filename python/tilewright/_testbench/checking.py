"""Judges a result for a folder that anyone may have written, so nothing in it is taken on trust."""

from pathlib import Path

from tilewright._testbench.fitting import compare_golden, fitting_hint
from tilewright._testbench.folders import (
    DESCRIPTION,
    read_description,
    read_sample,
    tensor_lengths,
)
from tilewright._testbench.judging import (
    Rules,
    Verdict,
    apply_standard,
    describe,
    find_cause,
    judge,
    summarise,
)
from tilewright._testbench.mistakes import name_cause
from tilewright._testbench.mistakes.layouts import explain_size
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.operators.base import Graded, Sampled, Shape
from tilewright._testbench.raw_files import WrongSize, doubles, size_of
from tilewright._testbench.samples import Sample
from tilewright._testbench.tolerance import compare
from tilewright._testbench.wording import commas
from tilewright._types import Array


def configure(folder: Path, name: str | None, shape: Shape | None, dtype: str | None) -> Sampled:
    """What the caller leaves out comes from `sample.json`."""
    stated = None if name and shape and dtype else read_description(folder)
    if name is None:
        if stated is None:
            problem = (
                f"has no {DESCRIPTION}, so give OP and --shape"
                if folder.is_dir()
                else "no such folder"
            )
            raise ValueError(f"{folder}: {problem}")
        name, shape = stated.op, shape or stated.shape
    kind = SAMPLED[name]
    if not issubclass(kind, Graded):
        return _configure_without_golden(kind, folder, shape, dtype)
    if stated and stated.op == name:
        shape, dtype = shape or stated.shape, dtype or stated.dtype
    try:
        return kind.configure(shape, dtype)
    except ValueError as error:
        raise ValueError(f"{error}{fitting_hint(kind, folder, shape)}") from None


def _configure_without_golden(
    kind: type[Sampled], folder: Path, shape: Shape | None, dtype: str | None
) -> Sampled:
    """No golden file would show a misstated dtype, so `sample.json` may not be overruled."""
    stated = read_description(folder)
    if stated and stated.op == kind.name:
        if dtype not in (None, stated.dtype):
            raise ValueError(f"{folder / DESCRIPTION}: says {stated.dtype}, but --dtype is {dtype}")
        dtype = stated.dtype
    return kind.configure(shape or tensor_lengths(folder, dtype or kind.default_dtype), dtype)


def read_folder(op: Sampled, folder: Path) -> Sample:
    try:
        return read_sample(op, folder)
    except WrongSize as error:
        hint = fitting_hint(type(op), folder, op.shape) if isinstance(op, Graded) else ""
        raise ValueError(f"{error}{hint}") from None


def read_result(op: Sampled, path: Path) -> Array:
    try:
        return op.result_file().read(path)
    except WrongSize as error:
        reason = explain_size(op.result_file(), size_of(path) or 0)
        raise ValueError(f"{error}; {reason.text}" if reason else error) from None


def _doubt(sample: Sample, folder: Path, golden: Array, rules: Rules) -> str | None:
    """Why the golden file does not belong to the inputs, if it does not."""
    op, found = sample.graded_op, compare_golden(sample, folder)
    if not found.wrong.any():
        return None
    hint = fitting_hint(type(op), folder, op.shape)
    if not hint:
        cause = name_cause(sample, golden, found, rules.hardware)
        hint = "; no other shape or dtype fits" + (f", and in it {cause.text}" if cause else "")
    return (
        f"the inputs do not give this golden file with --shape {commas(op.shape)} and --dtype "
        f"{op.dtype}: {found.wrong.sum()} of {golden.size} elements differ{hint}"
    )


def judge_theirs(sample: Sample, folder: Path, result: Array, rules: Rules) -> Verdict:
    """First it proves that the inputs give the golden file."""
    golden = None
    if isinstance(sample.op, Graded):
        file = sample.op.result_file()
        golden = file.read(folder / file.name)
        if doubt := _doubt(sample, folder, golden, rules):
            raise ValueError(f"{folder / file.name}: {doubt}")
    verdict = judge(sample, result, rules, golden)
    find_cause(verdict, sample, result, rules)
    describe(verdict, sample, rules)
    return verdict


def note_if_stale(verdict: Verdict, sample: Sample, folder: Path, result: Path) -> None:
    """A kernel that did not run leaves the result of earlier inputs in place."""
    files = sample.op.files()
    written = max((folder / files[name].name).stat().st_mtime for name in sample.inputs)
    if not verdict.passed and result.stat().st_mtime < written:
        text = f"{result} is older than the inputs, so an earlier run may have left it"
        verdict.lines.append(("stale", text))
        verdict.details["stale"] = True


def judge_ours(sample: Sample, folder: Path, ours: Array, rules: Rules) -> Verdict:
    """Here the folder is on trial as much as the result."""
    if not isinstance(sample.op, Graded):
        verdict = judge(sample, ours, rules)
        del verdict.details["actual"]
        verdict.passed &= not ours[0]
        return verdict
    file = sample.op.result_file()
    golden = file.read(folder / file.name)
    # Both sides were summed and rounded, so each has its own allowance.
    verdict = summarise(compare(ours, doubles(golden), 2 * sample.allowed))
    differs = not verdict.passed
    if rules.standard:
        apply_standard(verdict, rules.standard, ours, golden)
    describe(verdict, sample, rules)
    if differs and (doubt := _doubt(sample, folder, golden, rules)):
        verdict.lines.append(("golden", doubt))
        verdict.details["golden"] = doubt
    return verdict
