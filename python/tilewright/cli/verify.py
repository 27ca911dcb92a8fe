"""`tilewright verify`: runs a user's kernel at the hardware's edges, and diagnoses a failure."""

import argparse
import math
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import progress
from rich.text import Text

from tilewright._testbench.judging import Rules, describe
from tilewright._testbench.keeping import keep, require_keepable
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.running import ACTUAL, Command, split_command
from tilewright._testbench.shrinking import shrink
from tilewright._testbench.verifying import (
    MOST_HANGS,
    Case,
    Pins,
    Trial,
    edge_cases,
    overall_cause,
    try_case,
    try_cases,
)
from tilewright._testbench.wording import commas
from tilewright.cli import sample_options
from tilewright.cli.command import console, counted, print_json, whole_number
from tilewright.cli.verdicts import as_json, print_labelled, print_verdict, save_plot, status_word

SUMMARY = "run your kernel on samples at the hardware's edges, then shrink and diagnose a failure"

_LINES_SHOWN = 8


def _pins(text: str) -> Pins:
    return tuple(None if size == "_" else whole_number(1, 2**48)(size) for size in text.split(","))


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"must be seconds above 0 and up to 1e6, got {text!r}")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sample_options.add_operator(parser, SAMPLED)
    parser.add_argument(
        "--run",
        dest="command_line",
        metavar="'COMMAND {}'",
        required=True,
        help=f"runs your kernel, without a shell, on the folder {{}}, and leaves {ACTUAL} there",
    )
    sample_options.add_dtype(parser)
    parser.add_argument(
        "--shape", type=_pins, default=(), help="fixes sizes, with _ for the free ones: _,4,_"
    )
    sample_options.add_seed(parser)
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=_seconds, default=60, help="for a run (default: 60)"
    )
    parser.add_argument(
        "--keep", metavar="DIR", type=Path, help="for the failing sample (default: a temporary one)"
    )
    sample_options.add_judging(parser)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """The command has its own session, so it would outlive us if a signal ended us at once."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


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


class _Table:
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


def _last_lines(trial: Trial) -> list[str]:
    return [line.expandtabs() for line in trial.outcome.output.splitlines() if line.strip()][
        -_LINES_SHOWN:
    ]


def _trial_as_json(trial: Trial) -> dict[str, object]:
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


def _print_summary(trials: list[Trial], total: int, rules: Rules) -> None:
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
    # The diagnosis shows only the first failure's output.
    problems = {t.outcome.problem.name: t for t in reversed(trials) if t.outcome.problem}
    first_failure = next((trial for trial in trials if not trial.verdict.passed), None)
    for trial in reversed(problems.values()):
        if trial is not first_failure:
            print_labelled(_shape_text(trial.case) + " ", trial.verdict.summary)
            _print_output(trial)


def _print_output(trial: Trial) -> None:
    for number, line in enumerate(_last_lines(trial)):
        print_labelled("" if number else "output", line[:500], wrap=False)


def _print_failure(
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


def run(args: argparse.Namespace) -> int:
    rules = sample_options.rules_from(args)
    command = Command(split_command(args.command_line), args.timeout)
    cases = edge_cases(SAMPLED[args.op], args.dtype, rules.hardware, args.seed, args.shape)
    if args.keep:
        require_keepable(args.keep)
    table, trials = _Table(cases, args.json), []

    def attempt(case: Case) -> Trial:
        table.bar.update(table.task, description=f"shrinking: {_shape_text(case)}")
        return try_case(case, command, rules)

    with _unwinding_on_signals(), table.bar:
        for trial in try_cases(cases, command, rules):
            trials.append(trial)
            table.add(trial)
        first = next((trial for trial in trials if not trial.verdict.passed), None)
        smallest = first and shrink(first, attempt, args.shape)

    op = cases[0].recipe.op
    report: dict[str, object] = {"op": op.name, "dtype": op.dtype, "passed": first is None}
    report |= {"samples": list(map(_trial_as_json, trials)), "not_run": len(cases) - len(trials)}
    if not args.json:
        _print_summary(trials, len(cases), rules)
    if first is None or smallest is None:
        if args.json:
            print_json(report | {"failure": None})
        return 0

    sample = smallest.case.recipe.make()
    if not smallest.outcome.problem:
        smallest.verdict.cause = overall_cause(trials, smallest, rules)
        describe(smallest.verdict, sample, rules)
    folder = keep(smallest, args.keep)
    if args.json:
        origin = {"shrunk_from": first.case.recipe.op.shape, "folder": str(folder)}
        print_json(report | {"failure": _trial_as_json(smallest) | origin})
    else:
        _print_failure(first, smallest, folder, command, rules.standard)
    if args.plot and not smallest.outcome.problem:
        save_plot(args.plot, sample, smallest.verdict)
    return 1
