"""`tilewright compare`: what quantising a language model has cost, and what it has gained."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rich.progress import Progress

from tilewright._checkpoint.companions import local_path
from tilewright._checkpoint.shards import map_tensors
from tilewright.cli.command import (
    console,
    counted,
    print_json,
    printable,
    read_text,
    require_transformers,
)
from tilewright.cli.comparison_table import print_comparison

if TYPE_CHECKING:
    from tilewright.torch._models.comparison import Speeds

SUMMARY = "measure a quantised language model's size, quality and speed beside its original's"

# This is many times what the measured tokens take, and keeps a huge file from being read whole.
_CHARACTERS = 200_000

Item = TypeVar("Item")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", metavar="ORIGINAL", help="a folder, or a name on the hub")
    parser.add_argument("quantized", metavar="QUANTISED", help="likewise")
    parser.add_argument(
        "--text",
        metavar="FILE",
        type=Path,
        help="UTF-8 text to measure quality on (default: text that the original samples)",
    )


def _track(items: Sequence[Item], description: str) -> Iterator[Item]:
    """A bar on a terminal, and otherwise a line. No thread redraws it while a model is timed."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        errors.print(description)
        yield from items
        return
    with Progress(console=errors, transient=True, auto_refresh=False) as progress:
        task = progress.add_task(description, total=len(items))
        for done, item in enumerate(items):
            progress.update(task, completed=done, refresh=True)
            yield item


def _weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in {t.file for t in map_tensors(folder).values()})


def _speed_row(label: str, speeds: "Speeds") -> tuple[str, str, str, str]:
    both = speeds.original, speeds.quantized
    original, quantized = (f"{speed.tokens_per_second:.1f} ({speed.dtype})" for speed in both)
    ratio = speeds.quantized.tokens_per_second / speeds.original.tokens_per_second
    return f"{label}, tokens/s", original, quantized, f"{ratio:.2f}"


def run(args: argparse.Namespace) -> int:
    require_transformers("comparing")
    text = None if args.text is None else read_text(args.text, _CHARACTERS)
    folders = local_path(args.original), local_path(args.quantized)
    original_bytes, quantized_bytes = map(_weight_bytes, folders)

    from transformers.utils.logging import disable_progress_bar

    from tilewright.torch._models.comparison import TOKENS, compare

    disable_progress_bar()  # type: ignore[no-untyped-call]
    result = compare(*folders, text, _track)
    quality = result.quality
    if args.json:
        report = {
            "original": args.original,
            "quantized": args.quantized,
            "text": None if text is None else str(args.text),
            "original_bytes": original_bytes,
            "quantized_bytes": quantized_bytes,
        }
        print_json(report | asdict(result))
    else:
        prompt = _speed_row(f"prompt of {result.prompt.tokens}", result.prompt)
        speeds = prompt, _speed_row("decoding", result.decoding)
        print_comparison(original_bytes, quantized_bytes, quality, speeds)
        source = "that the original sampled" if text is None else f"of {printable(str(args.text))}"
        print(f"Quality is in float32, on {counted(quality.tokens, 'token')} {source}.")
    if text is not None and quality.tokens < TOKENS:
        print(
            f"note: the text has only {quality.tokens} of the usual {TOKENS} tokens, "
            "so the figures for quality are rougher",
            file=sys.stderr,
        )
    return 0
