import argparse
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilewright._compare import compare
from tilewright._types import Array
from tilewright.cli.command import UsageError, add_operator_arguments, print_json
from tilewright.cli.device import Device, add_device_argument, open_device
from tilewright.cli.operators import SAMPLED, Arrays, Graded, NonFiniteCheck, Sampled
from tilewright.cli.raw_files import RawFile
from tilewright.cli.samples import numbered_tensors, read_inputs, sample_paths, tensor_lengths

SUMMARY = "compute from a sample folder, and compare with its golden file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_operator_arguments(parser, SAMPLED)
    parser.add_argument("folder", metavar="DIR", type=Path, help="the sample folder")
    parser.add_argument(
        "--actual", metavar="FILE", type=Path, help="judge this result, from another device"
    )
    parser.add_argument(
        "--save", metavar="FILE", type=Path, help="keep our result, laid out like the golden file"
    )
    add_device_argument(parser)


@dataclass
class Verdict:
    passed: bool
    text: str
    details: dict[str, Any]


def judge_result(op: Graded, inputs: Arrays, result: Array, golden: Array) -> Verdict:
    found = compare(result, golden, op.tolerance(), lambda: op.reference(inputs).magnitude)
    text = f"{found.wrong} of {found.elements} elements wrong"
    if found.worst is None:
        text += f"; the largest error is {found.largest_error:.3g}"
    else:
        text += (
            f"; the worst is at {list(found.worst.position)}: got {found.worst.got:.9g}, "
            f"want {found.worst.want:.9g}, allowed error {found.worst.allowed:.3g}"
        )
    return Verdict(found.wrong == 0, text, asdict(found))


def judge_flag(inputs: Arrays, flag: float, actual: float | None) -> Verdict:
    text = f"flag {flag}: every value in {len(inputs)} files is finite"
    details: dict[str, Any] = {"flag": flag, "files": []}
    if flag:
        for name, values in inputs.items():
            with np.errstate(invalid="ignore"):
                bad = np.flatnonzero(~np.isfinite(values))
            if bad.size:
                first = {"first": int(bad[0]), "value": float(values[bad[0]])}
                details["files"].append({"file": name, "non_finite": bad.size, **first})
        text = f"flag {flag}: " + "; ".join(
            "{file} has {non_finite} non-finite, the first at [{first}]: {value}".format(**finding)
            for finding in details["files"]
        )
    if actual is None:
        return Verdict(not flag, text, details)
    return Verdict(actual == flag, f"got flag {actual}, want {text}", details | {"actual": actual})


def check_sample(
    op: Sampled,
    folder: Path,
    device: Device,
    actual_path: Path | None = None,
    save_path: Path | None = None,
) -> Verdict:
    inputs = read_inputs(op, folder)
    layout = op.golden() if isinstance(op, Graded) else RawFile("flag", "float32", (1,))
    golden = layout.read(folder / layout.name) if isinstance(op, Graded) else None
    actual = layout.read(actual_path) if actual_path else None
    if save_path:
        for path in [*sample_paths(op, folder), *filter(None, [actual_path])]:
            if save_path.resolve() == path.resolve():
                raise UsageError(
                    f"{save_path}: --save names a file of the sample, or the one being judged"
                )

    try:
        ours = op.run(inputs, device)
    except IndexError as error:
        raise UsageError(f"{folder / op.files()['index'].name}: {error}") from None
    if save_path:
        layout.write(save_path, ours)
    if isinstance(op, Graded) and golden is not None:
        return judge_result(op, inputs, ours if actual is None else actual, golden)
    return judge_flag(inputs, float(ours[0]), None if actual is None else float(actual[0]))


def run(args: argparse.Namespace) -> int:
    device = open_device(args.device)
    kind, shape = SAMPLED[args.op], args.shape
    if kind is NonFiniteCheck and shape is None:
        shape = tensor_lengths(args.folder, args.dtype or kind.default_dtype)
    elif kind is NonFiniteCheck:
        for number, path in numbered_tensors(args.folder).items():
            if number >= len(shape):
                raise UsageError(f"{path}: --shape has no length for it, only {len(shape)} in all")

    op = kind.configure(shape, args.dtype)
    verdict = check_sample(op, args.folder, device, args.actual, args.save)
    if args.json:
        head = {"op": op.name, "shape": op.shape, "dtype": op.dtype, "passed": verdict.passed}
        print_json(head | verdict.details)
    else:
        print(f"{'PASS' if verdict.passed else 'FAIL'} {op.name}: {verdict.text}")
    return 0 if verdict.passed else 1
