"""The options that `check`, `generate`, `verify` and `plan` share."""

import argparse
import importlib.util
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path

import tilewright
from tilewright._testbench.hardware import Hardware
from tilewright._testbench.judging import Rules
from tilewright._testbench.operators.base import FLOATS, Operator, Shape
from tilewright._testbench.raw_files import require_replaceable
from tilewright._testbench.standards import STANDARDS
from tilewright.cli.command import UsageError, whole_number

Operators = Mapping[str, type[Operator]]

parse_size = whole_number(0, 2**48)
parse_workers = whole_number(1, 2**16)


def parse_shape(text: str) -> Shape:
    try:
        return tuple(map(parse_size, text.split(",")))
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(
            f"must be sizes with commas between, such as 48,80,160; each {error}"
        ) from None


def parse_bytes(text: str) -> int:
    """K, M and G are powers of 1024, with or without B or iB."""
    parts = re.fullmatch(r"(\d[\d_]{0,20}(?:\.\d{1,9})?) ?(?:([KMG])I?)?B?", text.strip().upper())
    size = (
        Fraction(parts[1].replace("_", "")) * 1024 ** " KMG".index(parts[2] or " ") if parts else 0
    )
    if not 1 <= size <= 2**48 or size % 1:
        raise argparse.ArgumentTypeError(
            f"must be whole bytes up to 2^48, such as 196608, 192K or 1.5M, got {text!r}"
        )
    return int(size)


def operator_name(operators: Operators) -> Callable[[str], str]:
    def parse(name: str) -> str:
        names = ", ".join(operators)
        if name in operators:
            return name
        if name in tilewright.__all__:
            message = f"{name} exists in Python, but this command covers only {names}"
        else:
            message = f"invalid choice: {name!r} (choose from {names})"
        raise argparse.ArgumentTypeError(message)

    return parse


def add_operator(parser: argparse.ArgumentParser, operators: Operators) -> None:
    parser.add_argument(
        "op", metavar="OP", type=operator_name(operators), help=", ".join(operators)
    )


def add_shape(parser: argparse.ArgumentParser, operators: Operators) -> None:
    shapes = "; ".join(f"{name}: {op.axes}" for name, op in operators.items())
    parser.add_argument("--shape", type=parse_shape, help=f"sizes with commas between. {shapes}")


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=FLOATS,
        help="of the values (default: bfloat16 for mhc_post, else float32)",
    )


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=whole_number(0, 2**64 - 1), default=0, help="of the inputs (default: 0)"
    )


def add_judging(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--standard", choices=STANDARDS, help="judge by this rule of CANN's, and print its figures"
    )
    parser.add_argument(
        "--workers",
        type=parse_workers,
        help="the device's cores; also places a failure in the plan (default: 40 or 48)",
    )
    parser.add_argument(
        "--fast-memory",
        metavar="BYTES",
        type=parse_bytes,
        help="each core's buffer (default: 192K)",
    )
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, help="draw where the errors are: .png, .svg or .pdf"
    )


def rules_from(args: argparse.Namespace) -> Rules:
    """It also refuses a `--plot` that could not be drawn, before any time is spent."""
    if args.plot:
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"--plot must end in .png, .svg or .pdf, got {args.plot}")
        if not importlib.util.find_spec("matplotlib"):
            raise UsageError("--plot needs matplotlib: pip install 'tilewright[plot]'")
        require_replaceable(args.plot)
    shows_plan = bool(args.workers or args.fast_memory)
    return Rules(args.standard, Hardware.given(args.workers, args.fast_memory), shows_plan)
