import argparse
from pathlib import Path

from tilewright.cli.command import UsageError, add_operator_arguments, print_json, whole_number
from tilewright.cli.operators import SAMPLED
from tilewright.cli.samples import sample_paths, write_sample

SUMMARY = "write a sample folder: seeded inputs, and golden values from the float64 reference"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_operator_arguments(parser, SAMPLED)
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to write it")
    parser.add_argument(
        "--seed", type=whole_number(0, 2**64 - 1), default=0, help="of the inputs (default: 0)"
    )
    parser.add_argument("--force", action="store_true", help="replace a sample that is there")


def run(args: argparse.Namespace) -> int:
    op = SAMPLED[args.op].configure(args.shape, args.dtype)
    existing = [path for path in sample_paths(op, args.folder) if path.exists()]
    if existing and not args.force:
        raise UsageError(f"{existing[0]}: exists already; pass --force to replace the sample")
    sizes = {str(path): path.stat().st_size for path in write_sample(op, args.folder, args.seed)}
    if args.json:
        head = {"op": op.name, "shape": op.shape, "dtype": op.dtype, "seed": args.seed}
        print_json(head | {"files": sizes})
    else:
        for path, size in sizes.items():
            print(f"wrote {path} ({size} bytes)")
    return 0
