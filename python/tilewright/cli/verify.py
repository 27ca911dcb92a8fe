"""`tilewright verify`: runs a user's kernel at the hardware's edges, and diagnoses a failure."""

import argparse
import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilewright._testbench.judging import describe
from tilewright._testbench.keeping import keep, require_keepable
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.running import ACTUAL, Command, split_command
from tilewright._testbench.shrinking import shrink
from tilewright._testbench.verifying import (
    Case,
    Pins,
    Trial,
    edge_cases,
    overall_cause,
    try_case,
    try_cases,
)
from tilewright._testbench.workers import cpu_plan
from tilewright.cli import sample_options
from tilewright.cli.command import print_json, whole_number
from tilewright.cli.verdicts import save_plot
from tilewright.cli.verify_report import Table, print_failure, print_summary, trial_as_json

SUMMARY = "run your kernel on samples at the hardware's edges, then shrink and diagnose a failure"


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


def run(args: argparse.Namespace) -> int:
    rules = sample_options.rules_from(args)
    command = Command(split_command(args.command_line), args.timeout)
    cases = edge_cases(SAMPLED[args.op], args.dtype, rules.hardware, args.seed, args.shape)
    if args.keep:
        require_keepable(args.keep)
    for case in cases if rules.shows_plan else []:  # A buffer that is too small is refused now.
        cpu_plan(case.recipe.op, rules.hardware.core_counts[0], rules.hardware.fast_memory)
    table, trials = Table(cases, args.json), []

    def attempt(case: Case) -> Trial:
        table.show_shrinking(case)
        return try_case(case, command, rules)

    with _unwinding_on_signals(), table.bar:
        for trial in try_cases(cases, command, rules):
            trials.append(trial)
            table.add(trial)
        first = next((trial for trial in trials if not trial.verdict.passed), None)
        smallest = first and shrink(first, attempt, args.shape)

    op = cases[0].recipe.op
    report: dict[str, object] = {"op": op.name, "dtype": op.dtype, "passed": first is None}
    report |= {"samples": list(map(trial_as_json, trials)), "not_run": len(cases) - len(trials)}
    if not args.json:
        print_summary(trials, len(cases), rules)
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
        print_json(report | {"failure": trial_as_json(smallest) | origin})
    else:
        print_failure(first, smallest, folder, command, rules.standard)
    if args.plot and not smallest.outcome.problem:
        save_plot(args.plot, sample, smallest.verdict)
    return 1
