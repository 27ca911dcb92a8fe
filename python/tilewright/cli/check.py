"""`tilewright check`: judges one result for one sample folder."""

import argparse
import os
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from tilewright._testbench.checking import (
    configure,
    judge_ours,
    judge_theirs,
    note_if_stale,
    read_folder,
    read_result,
)
from tilewright._testbench.folders import sample_paths
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.operators.base import Sampled
from tilewright._testbench.raw_files import write_whole
from tilewright.cli import sample_options
from tilewright.cli.command import UsageError, print_json
from tilewright.cli.device import add_device_argument, open_device
from tilewright.cli.verdicts import as_json, print_verdict, save_plot

SUMMARY = "judge a result for a sample folder, ours or another device's, and say what is wrong"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OP] DIR [options]"
    parser.add_argument("op", metavar="OP", help=f"{', '.join(SAMPLED)} (default: sample.json's)")
    # With nargs="?", Python 3.11 would not take an option between OP and DIR.
    parser.add_argument("folder", metavar="DIR", help="the sample folder").required = False
    sample_options.add_shape(parser, SAMPLED)
    sample_options.add_dtype(parser)
    parser.add_argument(
        "--actual", metavar="FILE", type=Path, help="judge this result, from another device"
    )
    parser.add_argument(
        "--save", metavar="FILE", type=Path, help="keep our result, laid out like the golden file"
    )
    sample_options.add_judging(parser)
    add_device_argument(parser)


def _operator_and_folder(args: argparse.Namespace) -> tuple[str | None, Path]:
    if args.folder is None:
        if args.op in SAMPLED and not Path(args.op).is_dir():
            raise UsageError(f"DIR must follow {args.op}")
        return None, Path(args.op)
    try:
        return sample_options.operator_name(SAMPLED)(args.op), Path(args.folder)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"OP: {error}") from None


def _is_standard_output(path: Path | None) -> bool:
    try:
        return path is not None and os.path.samestat(path.stat(), os.fstat(1))
    except OSError:
        return False


def _protect_inputs(op: Sampled, folder: Path, args: argparse.Namespace) -> None:
    kept = {path.resolve() for path in [*sample_paths(op, folder), *filter(None, [args.actual])]}
    for option, path in [("--save", args.save), ("--plot", args.plot)]:
        if path and path.resolve() in kept:
            raise UsageError(
                f"{path}: {option} names a file of the sample, or the one being judged"
            )


def run(args: argparse.Namespace) -> int:
    name, folder = _operator_and_folder(args)
    rules, device = sample_options.rules_from(args), open_device(args.device)
    op = configure(folder, name, args.shape, args.dtype)
    _protect_inputs(op, folder, args)
    sample = read_folder(op, folder)
    if args.actual:
        verdict = judge_theirs(sample, folder, read_result(op, args.actual), rules)
        note_if_stale(verdict, sample, folder, args.actual)
    if args.save or not args.actual:
        ours = device.compute(sample)
    if not args.actual:
        verdict = judge_ours(sample, folder, ours, rules)

    saves_to_output = _is_standard_output(args.save) and not args.save.is_char_device()
    if saves_to_output:
        sys.stdout.buffer.write(op.result_file().encode(ours))
    elif args.save:
        write_whole(args.save, op.result_file().encode(ours))
    with redirect_stdout(sys.stderr) if saves_to_output else nullcontext():
        if args.json:
            print_json(as_json(op, verdict))
        else:
            print_verdict(op.name, verdict)
    if args.plot:
        save_plot(args.plot, sample, verdict)
    return 0 if verdict.passed else 1
