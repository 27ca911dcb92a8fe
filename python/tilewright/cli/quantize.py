import argparse
import os
import re
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from rich.filesize import decimal

from tilewright._checkpoint.conversion import CONFIG, DEFAULT_ROUNDING, Conversion
from tilewright._checkpoint.files import read_json
from tilewright._checkpoint.guessed_architecture import GuessedArchitecture
from tilewright._checkpoint.settings import is_closed, is_ours
from tilewright._checkpoint.shards import INDEX, SINGLE
from tilewright._checkpoint.staging import staged_folder, workspace_beside
from tilewright._mx import Rounding
from tilewright.cli.command import FileProgress, UsageError, counted, print_json, printable

SUMMARY = "write a safetensors checkpoint again with MXFP4 weights, in a standard layout"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="IN", type=Path, help="a model's folder, a safetensors file or an index"
    )
    parser.add_argument("target", metavar="OUT", type=Path, help="the folder to make")
    parser.add_argument(
        "--force", action="store_true", help="replace a checkpoint in OUT, and all that OUT holds"
    )
    parser.add_argument(
        "--keep",
        metavar="PATTERN",
        action="append",
        default=[],
        help="leave these modules as they are, such as self_attn or 'layers.0.*_proj'; repeatable",
    )
    parser.add_argument(
        "--scale-rounding",
        choices=get_args(Rounding),
        default=DEFAULT_ROUNDING,
        help="as for mx_quantize (default: %(default)s)",
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError for a loop


def _holds(folder: Path, path: Path) -> bool:
    """Whatever links lead to either. A folder holds itself."""
    path = _real(path)
    return folder.exists() and any(p.exists() and p.samefile(folder) for p in (path, *path.parents))


def _require_apart(source: Path, inputs: list[Path], target: Path) -> None:
    if source.is_dir() and _holds(source, target):
        raise UsageError(f"{target}: OUT must be outside IN, which is never changed")
    for file in inputs:
        if _holds(target, file) or _holds(target, file.parent):
            raise UsageError(f"{target}: OUT must not hold {file}, since IN is never changed")


def _checkpoint_config(folder: Path) -> dict[str, Any] | None:
    """None unless the folder has a config and weights. The weights may be damaged."""
    try:
        has_weights = (folder / SINGLE).is_file() or (folder / INDEX).is_file()
        return read_json(folder / CONFIG) if has_weights else None
    except (FileNotFoundError, ValueError):
        return None


def _require_replaceable(target: Path, force: bool) -> None:
    if not (entries := sorted(target.iterdir())):
        return
    if (config := _checkpoint_config(target)) is None:
        raise UsageError(
            f"{target}: holds {entries[0].name}, but no {CONFIG} with {SINGLE} or its shards; "
            "even --force replaces only a checkpoint"
        )
    is_earlier_output = is_ours(config.get("quantization_config"))
    if (inner := next(filter(Path.is_dir, entries), None)) and not is_earlier_output:
        raise UsageError(
            f"{target}: holds the folder {inner.name} and no MXFP4 checkpoint, "
            "so even --force does not replace it"
        )
    if not force:
        raise UsageError(f"{target}: exists already; pass --force to replace it")


def _require_room(target: Path, force: bool) -> None:
    if target.suffix.lower() in (".safetensors", ".gguf") or (
        target.exists() and not target.is_dir()
    ):
        raise UsageError(f"{target}: OUT must name a folder, for the weights and their config")
    if not target.exists():
        return
    if os.path.ismount(_real(target)) or _holds(target, Path.cwd()):
        raise UsageError(
            f"{target}: a mount point or the working folder cannot be replaced; "
            "name a new folder inside it"
        )
    _require_replaceable(target, force)


def _in_layer_order(name: str) -> str:
    return re.sub("[0-9]+", lambda number: number[0].zfill(9), name)


def _print(report: dict[str, Any]) -> None:
    layers = report["layers"]
    names = [printable(layer["name"]) for layer in layers]
    width = max(map(len, names))
    print(f"{'weight':{width}}  {'[N, K]':16} error")
    for name, layer in zip(names, layers, strict=True):
        note = "  stored as [K, N]" if layer["transposed"] else ""
        print(f"{name:{width}}  {list(layer['shape'])!s:16} {layer['error']:.4f}{note}")
    for reason, count in Counter(report["kept"].values()).items():
        first = next(name for name, why in report["kept"].items() if why == reason)
        print(f"kept {printable(first)}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
    print(
        f"wrote {printable(report['output'])}: {counted(len(layers), 'layer')} in MXFP4, "
        f"{decimal(report['input_bytes'])} to {decimal(report['output_bytes'])}"
    )


def _why_transformers_refuses(conversion: Conversion) -> str:
    if isinstance(conversion.architecture, GuessedArchitecture) and (
        not conversion.architecture.is_sure
    ):
        return (
            "transformers will refuse this checkpoint, since it could not be asked what it calls "
            "the model's layers; pip install 'tilewright[models]' and quantise again to change that"
        )
    return "transformers cannot read this layout, and will refuse it; load it with tilewright"


def run(args: argparse.Namespace) -> int:
    conversion = Conversion(args.source, args.keep)
    _require_apart(args.source, conversion.inputs, args.target)
    _require_room(args.target, args.force)

    input_bytes = sum(shard.stat().st_size for shard in conversion.shards)
    bar = FileProgress(len(conversion.shards), input_bytes)
    try:
        with bar, staged_folder(_real(args.target), args.force) as folder:
            layers = conversion.write(folder, args.scale_rounding, bar.next_file, bar.add_bytes)
            output_bytes = sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
            _require_room(args.target, args.force)  # again, since writing can take hours
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"{args.target}: was not written: {error}") from None

    kept = conversion.selection.kept
    report = {
        "input": str(args.source),
        "output": str(args.target),
        "scale_rounding": args.scale_rounding,
        "input_bytes": input_bytes,
        "output_bytes": output_bytes,
        "layers": [asdict(x) for x in sorted(layers, key=lambda x: _in_layer_order(x.name))],
        "kept": {name: kept[name] for name in sorted(kept, key=_in_layer_order)},
        "transformers_refuses": is_closed(conversion.settings),
        "copied": [str(file.relative_to(conversion.folder)) for file in conversion.companions],
    }
    (print_json if args.json else _print)(report)
    if (workspace := workspace_beside(_real(args.target))).exists():
        print(
            f"note: some files of an earlier {printable(str(args.target))} could not be deleted; "
            f"they are in {printable(str(workspace))}",
            file=sys.stderr,
        )
    if is_closed(conversion.settings):
        print(f"note: {_why_transformers_refuses(conversion)}", file=sys.stderr)
    return 0
