"""`tilewright quantize`: writes a checkpoint again with packed weights."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from tilewright._checkpoint.companions import local_path
from tilewright._checkpoint.conversion import Conversion
from tilewright._checkpoint.rule import MODEL_FORMATS, require_calibration_options, rounding_for
from tilewright._mx import Rounding
from tilewright.cli.command import FileProgress, print_json, read_text, require_transformers
from tilewright.cli.quantize_report import describe, note_if_closed, print_summary
from tilewright.cli.quantize_target import require_apart, require_room, staged_target

SUMMARY = "write a checkpoint again with MXFP4, NVFP4 or MXFP8 weights, in a standard layout"

_TEXT_CHARACTERS = 2_000_000
"""The most that are read for calibration, so that a huge file costs no more than a small one."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="IN",
        help="a model's folder, a safetensors file, an index, or a name on the hub",
    )
    parser.add_argument("target", metavar="OUT", type=Path, help="the folder to make")
    parser.add_argument(
        "--format",
        choices=MODEL_FORMATS,
        default="mxfp4",
        help="of the linear layers and the experts (default: %(default)s)",
    )
    parser.add_argument(
        "--calibrate",
        metavar="TEXT",
        nargs="?",
        type=Path,
        const=True,
        help="choose codes by GPTQ, on this UTF-8 file or else on text that the model samples",
    )
    parser.add_argument(
        "--bits",
        metavar="B",
        type=float,
        help="calibrate, and put the most harmed layers in MXFP8 until the layers average B bits",
    )
    parser.add_argument(
        "--embeddings", action="store_true", help="pack the token embedding and the head as MXFP8"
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
        help="of the layers, as for mx_quantize (default: even for MXFP4, rceil for MXFP8)",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace a checkpoint in OUT, and all that OUT holds"
    )


def run(args: argparse.Namespace) -> int:
    format = MODEL_FORMATS[args.format]
    rounding = rounding_for(format, args.scale_rounding)
    is_calibrated = args.calibrate is not None or args.bits is not None
    if is_calibrated:
        require_calibration_options(format, args.scale_rounding, args.bits)
        require_transformers("calibration")
    text = read_text(args.calibrate, _TEXT_CHARACTERS) if isinstance(args.calibrate, Path) else None
    source = local_path(args.source)
    conversion = Conversion(source, args.keep, format, args.embeddings)
    require_apart(source, conversion.inputs, args.target)
    require_room(args.target, args.force)

    calibration = None
    if is_calibrated:
        from tilewright.cli.quantize_calibration import CalibratedConversion

        layers_only = Conversion(source, args.keep, format)
        job = CalibratedConversion(conversion, layers_only, text, args.bits)
        with staged_target(args.target, args.force) as folder:
            written, calibration = job.write(folder)
    else:
        bar = FileProgress(len(conversion.shards), conversion.input_bytes)
        with staged_target(args.target, args.force) as folder, bar:
            written = conversion.write(folder, args.scale_rounding, bar.next_file, bar.add_bytes)

    report = {
        "input": args.source,
        "output": str(args.target),
        "format": args.format,
        "scale_rounding": None if format == "nvfp4" or is_calibrated else rounding,
        **describe(conversion, written),
        "calibration": calibration and asdict(calibration),
    }
    if args.json:
        print_json(report)
    else:
        print_summary(report)
        if calibration:
            calibration.print(conversion.input_bytes, written.nbytes)
    note_if_closed(conversion, written)
    return 0
