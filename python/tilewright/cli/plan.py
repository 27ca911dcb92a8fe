import argparse

from tilewright import _core
from tilewright.cli.command import add_operator_arguments, print_json, whole_number
from tilewright.cli.operators import PLANNED

SUMMARY = "show how the work is cut over workers and into tiles"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_operator_arguments(parser, PLANNED)
    parser.add_argument(
        "--workers", type=whole_number(1, 2**16), help="(default: this machine's threads)"
    )
    parser.add_argument(
        "--fast-memory",
        metavar="BYTES",
        type=whole_number(1, 2**48),
        help="what each worker has for a tile (default: this CPU's L2 cache)",
    )


def run(args: argparse.Namespace) -> int:
    op = PLANNED[args.op].configure(args.shape, args.dtype)
    machine = _core.machine_info()
    fast_memory = args.fast_memory or machine["fast_memory"]
    plan = op.plan(args.workers or machine["threads"], fast_memory)
    text = plan.pop("text")
    if args.json:
        print_json({"shape": op.shape, "dtype": op.dtype, "fast_memory": fast_memory} | plan)
    else:
        print(text, end="")
    return 0
