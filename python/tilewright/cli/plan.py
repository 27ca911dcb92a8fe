import argparse
from typing import Any

from tilewright import _core
from tilewright.cli.command import add_operator_arguments, print_json, whole_number
from tilewright.cli.operators import PLANNED, Operator

SUMMARY = "show how a core operator is cut over workers and into tiles, or into a GPU's launches"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_operator_arguments(parser, PLANNED)
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="what to plan for (default: cpu; cuda needs no GPU)",
    )
    parser.add_argument(
        "--workers",
        type=whole_number(1, 2**16),
        help="how many share the work (default: this CPU's threads, or the GPU's multiprocessors)",
    )
    parser.add_argument(
        "--fast-memory",
        metavar="BYTES",
        type=whole_number(1, 2**48),
        help="what each worker has for a tile "
        "(default: this CPU's L2 cache, or a block's shared memory on the GPU)",
    )


def _cpu_plan(op: Operator, workers: int | None, fast_memory: int | None) -> dict[str, Any]:
    machine = _core.machine_info()
    workers, fast_memory = workers or machine["threads"], fast_memory or machine["fast_memory"]
    plan = getattr(_core, f"{op.name}_plan")(*op.plan_arguments(), workers, fast_memory)
    return {"fast_memory": fast_memory, **plan}


def _cuda_plan(op: Operator, workers: int | None, fast_memory: int | None) -> dict[str, Any]:
    return dict(getattr(_core, f"{op.name}_cuda_plan")(*op.plan_arguments(), workers, fast_memory))


def run(args: argparse.Namespace) -> int:
    op = PLANNED[args.op].configure(args.shape, args.dtype)
    make_plan = _cuda_plan if args.device == "cuda" else _cpu_plan
    plan = make_plan(op, args.workers, args.fast_memory)
    headline, _, details = plan.pop("text").partition("\n")
    assumes = op.planned_for
    if args.device == "cpu":
        assumes += "; a small call wakes fewer workers"
    if args.json:
        print_json({"shape": op.shape, "dtype": op.dtype, "assumes": assumes} | plan)
    else:
        print(headline, f"assumes: {assumes}", details, sep="\n", end="")
    return 0
