"""What `tilewright quantize` tells of a finished run, as JSON's values and as a few lines."""

import re
import sys
from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from rich.filesize import decimal

from tilewright._checkpoint.conversion import Conversion, Written
from tilewright._checkpoint.guessed_architecture import GuessedArchitecture
from tilewright._checkpoint.layouts import title
from tilewright._checkpoint.settings import is_closed
from tilewright.cli.command import counted, printable


def _in_layer_order(name: str) -> str:
    return re.sub("[0-9]+", lambda number: number[0].zfill(9), name)


def describe(conversion: Conversion, written: Written) -> dict[str, Any]:
    """The part of the report that does not repeat the command's arguments."""
    kept = conversion.selection.kept
    layers = sorted(written.layers, key=lambda layer: _in_layer_order(layer.name))
    return {
        "input_bytes": conversion.input_bytes,
        "output_bytes": written.nbytes,
        "layers": [asdict(layer) | {"format": title(layer.format).lower()} for layer in layers],
        "tied": conversion.selection.tied,
        "kept": {name: kept[name] for name in sorted(kept, key=_in_layer_order)},
        "transformers_refuses": is_closed(written.settings),
        "copied": [str(file.relative_to(conversion.folder)) for file in conversion.companions],
    }


def print_summary(report: dict[str, Any]) -> None:
    by_format = defaultdict(list)
    for layer in report["layers"]:
        by_format[layer["format"]].append(layer)
    for format, layers in sorted(by_format.items(), key=lambda item: -len(item[1])):
        worst = max(layers, key=lambda layer: layer["error"])
        print(
            f"packed {counted(len(layers), 'layer')} in {format.upper()}; "
            f"the largest error is {worst['error']:.3f}, in {printable(worst['name'])}"
        )
    for name, key in report["tied"].items():
        print(f"left out {printable(name)}: tied to {printable(key)}")
    for reason, count in Counter(report["kept"].values()).items():
        first = next(name for name, why in report["kept"].items() if why == reason)
        print(f"kept {printable(first)}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
    sizes = f"{decimal(report['input_bytes'])} to {decimal(report['output_bytes'])}"
    print(f"wrote {printable(report['output'])}: {sizes}")


def note_if_closed(conversion: Conversion, written: Written) -> None:
    """Says on standard error that transformers will refuse the result, if it will."""
    architecture = conversion.architecture
    if isinstance(architecture, GuessedArchitecture) and not architecture.is_sure:
        note = (
            "transformers will refuse this checkpoint, since it could not be asked what it calls "
            "the model's layers; pip install 'tilewright[models]' and quantise again to change that"
        )
    else:
        note = "transformers cannot read this layout, and will refuse it; load it with tilewright"
    if is_closed(written.settings):
        print(f"note: {note}", file=sys.stderr)
