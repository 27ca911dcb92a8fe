"""Tries a kernel at each of the hardware's edges."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright._testbench.guesses import Cause
from tilewright._testbench.hardware import Hardware
from tilewright._testbench.judging import Rules, Verdict, find_cause, judge
from tilewright._testbench.mistakes.flags import name_flag_cause
from tilewright._testbench.operators.base import Graded, Sampled
from tilewright._testbench.running import HANG, Outcome
from tilewright._testbench.samples import Recipe, Sample

Kernel: TypeAlias = Callable[[Sample], Outcome]
Pins: TypeAlias = tuple[int | None, ...]
"""For each axis, the one size that a kernel takes there, or None for any."""

MOST_HANGS = 3


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    why: str


@dataclass(frozen=True)
class Trial:
    case: Case
    outcome: Outcome
    verdict: Verdict

    @property
    def hung(self) -> bool:
        return self.outcome.problem is not None and self.outcome.problem.name == HANG


def edge_cases(
    kind: type[Sampled], dtype: str | None, hardware: Hardware, seed: int = 0, pins: Pins = ()
) -> list[Case]:
    if pins and not issubclass(kind, Graded):
        raise ValueError(f"{kind.name}: verify takes no --shape, since it varies the tensors")
    if pins and len(pins) != len(kind.axes.split(",")):
        given = ",".join(str(pin or "_") for pin in pins)
        raise ValueError(f"{kind.name}: --shape must be {kind.axes}, got {given}")
    cases: dict[Recipe, Case] = {}
    for shape, why, plants, hides_golden in kind.edges(dtype or kind.default_dtype, hardware):
        if pins:
            pinned = tuple(pin or size for pin, size in zip(pins, shape, strict=True))
            why, shape = why if pinned == shape else f"({why})", pinned
        recipe = Recipe(kind.configure(shape, dtype), seed, plants, hides_golden)
        cases.setdefault(recipe, Case(recipe, why))
    return list(cases.values())


def try_case(case: Case, kernel: Kernel, rules: Rules) -> Trial:
    sample = case.recipe.make()
    outcome = kernel(sample)
    if outcome.result is None:
        assert outcome.problem
        return Trial(case, outcome, Verdict(False, outcome.problem.text, cause=outcome.problem))
    verdict = judge(sample, outcome.result, rules)
    if not verdict.passed:
        find_cause(verdict, sample, outcome.result, rules)
    return Trial(case, outcome, verdict)


def try_cases(cases: Iterable[Case], kernel: Kernel, rules: Rules) -> Iterator[Trial]:
    """Stops early if the kernel keeps hanging, because each hang costs the whole timeout."""
    hangs = 0
    for case in cases:
        trial = try_case(case, kernel, rules)
        yield trial
        hangs += trial.hung
        if hangs == MOST_HANGS:
            return


def overall_cause(trials: Sequence[Trial], failure: Trial, rules: Rules) -> Cause | None:
    """A wrong flag has a cause only in the light of all the other flags."""
    op = failure.case.recipe.op
    if isinstance(op, Graded) or failure.outcome.problem:
        return failure.verdict.cause
    observed = [
        (list(trial.case.recipe.make().inputs.values()), float(trial.outcome.result[0]))
        for trial in trials
        if trial.outcome.result is not None
    ]
    return name_flag_cause(observed, op.dtype, rules.hardware)
