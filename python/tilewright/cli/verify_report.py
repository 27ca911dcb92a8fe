"""What `verify` prints: the table as it grows, the totals, and the first failure."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from rich import progress
from rich.text import Text

from tilewright._testbench.judging import Rules
from tilewright._testbench.running import ACTUAL, Command
from tilewright._testbench.verifying import (
    MOST_HANGS,
    Case,
    Trial,
)
from tilewright._testbench.wording import commas
from tilewright.cli.command import console, counted
from tilewright.cli.verdicts import as_json, print_labelled, print_verdict, status_word

_LINES_SHOWN = 8


def _shape_text(case: Case) -> str:
    shape = case.recipe.op.shape
    return commas(shape) if len(shape) <= 4 else f"{len(shape)} of {shape[0]}"


def _finding(trial: Trial) -> str:
    verdict, found = trial.verdict, trial.verdict.comparison
    if verdict.passed:
        return "but wrong by our own rule" if found is not None and found.wrong.any() else ""
    if verdict.cause:
        return verdict.cause.name
    if found is None:
        return "missed" if verdict.details["flag"] else "false alarm"
    return f"{found.wrong.sum()} wrong" if found.wrong.any() else verdict.summary


class Table:
    """A row for each sample as it ends, and on a terminal a bar below them."""

    def __init__(self, cases: list[Case], as_json: bool) -> None:
        self.out = console(stderr=as_json)
        self.widths = (
            max(len(text) for text in ["shape", *map(_shape_text, cases)]),
            max(len(case.why) for case in cases),
        )
        self.bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self.out,
            transient=True,
            disable=not self.out.is_terminal,
        )
        self.task = self.bar.add_task("", total=len(cases))
        self.total, self.done = len(cases), 0

    def _print(self, count: str, status: Text, shape: str, why: str, finding: str) -> None:
        cells = f"  {shape:{self.widths[0]}}  {why:{self.widths[1]}}  {finding}".rstrip()
        self.out.print(Text.assemble((f"{count:>5}  ", "dim"), status, cells), soft_wrap=True)

    def add(self, trial: Trial) -> None:
        if self.done == 0:
            self._print("", Text("    "), "shape", "edge", "")
        self.done += 1
        case, status = trial.case, status_word(trial.verdict.passed)
        self._print(
            f"{self.done}/{self.total}", status, _shape_text(case), case.why, _finding(trial)
        )
        self.bar.advance(self.task)

    def show_shrinking(self, case: Case) -> None:
        self.bar.update(self.task, description=f"shrinking: {_shape_text(case)}")


def _last_lines(trial: Trial) -> list[str]:
    lines = [line.expandtabs() for line in trial.outcome.output.splitlines() if line.strip()]
    return lines[-_LINES_SHOWN:]


def trial_as_json(trial: Trial) -> dict[str, object]:
    recipe = trial.case.recipe
    output = {} if trial.verdict.passed else {"output": _last_lines(trial)}
    return {
        **recipe.describe(),
        "edge": trial.case.why,
        **as_json(recipe.op, trial.verdict),
        **output,
    }


def _closest_figures(trials: list[Trial]) -> Iterator[str]:
    """Each of the standard's figures where it comes nearest to its limit, for quoting."""
    figures = [(figure, trial) for trial in trials for figure in trial.verdict.figures]
    for name in dict.fromkeys(figure.name for figure, _ in figures):
        figure, trial = max(
            (pair for pair in figures if pair[0].name == name), key=lambda pair: pair[0].strain
        )
        yield f"{figure} (the worst, at {_shape_text(trial.case)})"


def print_summary(trials: list[Trial], total: int, rules: Rules) -> None:
    op, failed = trials[0].case.recipe.op, sum(not trial.verdict.passed for trial in trials)
    text = (
        f"{failed} of {counted(len(trials), 'sample')} failed"
        if failed
        else f"all {total} samples passed"
    )
    if len(trials) < total:
        text += f"; {total - len(trials)} were not run, after {MOST_HANGS} hangs"
    print()
    console().print(status_word(not failed), f"{op.name} {op.dtype}: {text}", soft_wrap=True)
    for line in _closest_figures(trials):
        print_labelled(rules.standard or "", line)
    # The diagnosis covers only the first failure, so each other kind of bad run is shown here.
    problems = {t.outcome.problem.name: t for t in reversed(trials) if t.outcome.problem}
    first_failure = next((trial for trial in trials if not trial.verdict.passed), None)
    for trial in reversed(problems.values()):
        if trial is not first_failure:
            print_labelled(_shape_text(trial.case) + " ", trial.verdict.summary)
            _print_output(trial)


def _print_output(trial: Trial) -> None:
    for number, line in enumerate(_last_lines(trial)):
        print_labelled("" if number else "output", line[:500], wrap=False)


def print_failure(
    first: Trial, smallest: Trial, folder: Path, command: Command, standard: str | None
) -> None:
    shrunk = "" if smallest is first else f", shrunk from {_shape_text(first.case)}"
    print(f"\nThe first failure{shrunk}:")
    print_verdict(_shape_text(smallest.case), smallest.verdict)
    if smallest.outcome.problem:
        _print_output(smallest)
    if not folder.is_absolute() and str(folder).startswith("-"):
        folder = folder.absolute()
    check = ["tilewright", "check", str(folder), "--actual", str(folder / ACTUAL)]
    print_labelled("kept in", str(folder), wrap=False)
    print_labelled("again", shlex.join(command.arguments(folder)), wrap=False)
    print_labelled(
        "", shlex.join([*check, "--standard", standard] if standard else check), wrap=False
    )
