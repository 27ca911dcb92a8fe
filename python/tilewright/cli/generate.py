"""`tilewright generate`: writes one sample folder."""

import argparse
from pathlib import Path

from tilewright._testbench.folders import contents_of, sample_paths, write_folder
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.plants import Plant
from tilewright._testbench.samples import Recipe
from tilewright.cli import sample_options
from tilewright.cli.command import UsageError, print_json, printable

SUMMARY = "write a sample folder: seeded inputs, and golden values computed in float64"


def _plant(text: str) -> Plant:
    try:
        return Plant.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sample_options.add_operator(parser, SAMPLED)
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to write it")
    sample_options.add_shape(parser, SAMPLED)
    sample_options.add_dtype(parser)
    sample_options.add_seed(parser)
    parser.add_argument(
        "--plant",
        metavar="INPUT:INDEX=VALUE",
        type=_plant,
        action="append",
        default=[],
        help="put nan, inf, max, a number or 0xBITS there, as in dy:3,17=-inf; repeatable",
    )
    parser.add_argument("--force", action="store_true", help="replace a sample that is there")


def run(args: argparse.Namespace) -> int:
    op = SAMPLED[args.op].configure(args.shape, args.dtype)
    existing = [path for path in sample_paths(op, args.folder) if path.exists()]
    if existing and not args.force:
        raise UsageError(f"{existing[0]}: exists already; pass --force to replace the sample")
    recipe = Recipe(op, args.seed, tuple(args.plant))
    contents = contents_of(recipe.make())
    write_folder(op, args.folder, contents)
    sizes = {str(args.folder / name): len(data) for name, data in contents.items()}
    if args.json:
        print_json(recipe.describe() | {"files": sizes})
    else:
        for path, size in sizes.items():
            print(f"wrote {printable(path)} ({size} bytes)")
    return 0
