"""`tilewright plan`: how an operator's work is cut."""

import argparse
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tilewright import _core
from tilewright._testbench.operators import PLANNED
from tilewright._testbench.operators.base import Operator
from tilewright._testbench.workers import cpu_plan
from tilewright.cli import sample_options
from tilewright.cli.command import print_json

SUMMARY = "show how a core operator is cut over workers and into tiles, or into a GPU's launches"

_SHARE = re.compile(
    r"worker (?P<worker>\d+): (?P<size>[^,]*), (?P<start>.*) to (?P<end>[^,]*)(?P<steps>.*)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sample_options.add_operator(parser, PLANNED)
    sample_options.add_shape(parser, PLANNED)
    sample_options.add_dtype(parser)
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="what to plan for (default: cpu; cuda needs no GPU)",
    )
    parser.add_argument(
        "--workers",
        type=sample_options.parse_workers,
        help="how many share the work (default: this CPU's threads, or the GPU's multiprocessors)",
    )
    parser.add_argument(
        "--fast-memory",
        metavar="BYTES",
        type=sample_options.parse_bytes,
        help="what each worker has for a tile, such as 192K "
        "(default: this CPU's L2 cache, or a block's shared memory on the GPU)",
    )


def _cpu_plan(op: Operator, workers: int | None, fast_memory: int | None) -> dict[str, Any]:
    machine = _core.machine_info()
    workers, fast_memory = workers or machine["threads"], fast_memory or machine["fast_memory"]
    return {"fast_memory": fast_memory, **cpu_plan(op, workers, fast_memory)}


def _cuda_plan(op: Operator, workers: int | None, fast_memory: int | None) -> dict[str, Any]:
    return dict(getattr(_core, f"{op.name}_cuda_plan")(*op.plan_arguments(), workers, fast_memory))


def _folded(lines: list[str]) -> Iterator[str]:
    """Neighbouring workers whose shares differ only in place take one line."""

    def likeness(line: str) -> tuple[str, str] | None:
        share = _SHARE.fullmatch(line)
        return (share["size"], share["steps"]) if share else None

    for alike, group in itertools.groupby(lines, likeness):
        run = list(group)
        first, last = _SHARE.fullmatch(run[0]), _SHARE.fullmatch(run[-1])
        if alike and first and last and len(run) > 1:
            yield (
                f"workers {first['worker']} to {last['worker']}: {first['size']} each, "
                f"{first['start']} to {last['end']}{first['steps']}"
            )
        else:
            yield from run


def run(args: argparse.Namespace) -> int:
    op = PLANNED[args.op].configure(args.shape, args.dtype)
    make_plan = _cuda_plan if args.device == "cuda" else _cpu_plan
    plan = make_plan(op, args.workers, args.fast_memory)
    headline, *details = plan.pop("text").splitlines()
    assumes = op.planned_for
    if args.device == "cpu":
        assumes += "; a small call wakes fewer workers"
    if args.json:
        print_json({"shape": op.shape, "dtype": op.dtype, "assumes": assumes} | plan)
    else:
        print(headline, f"assumes: {assumes}", *_folded(details), sep="\n")
    return 0
