"""`tilewright scan`: finds NaN and Inf in stored tensors, reading each a piece at a time."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

import tilewright as tw
from tilewright._types import Array
from tilewright.cli.command import FileProgress, UsageError, counted, print_json, printable
from tilewright.cli.stored_tensors import Catalogue, StoredTensor, files_in, shards_of

SUMMARY = "name the tensors that hold NaN or Inf"

PIECE = 1 << 19
"""The most elements in memory at once."""


@dataclass
class Finding:
    file: str
    tensor: str
    dtype: str
    shape: tuple[int, ...]
    nan_count: int = 0
    inf_count: int = 0
    first: tuple[int, ...] = ()
    """The position of the first NaN or Inf in row-major order, whatever the file's order."""


@dataclass
class Report:
    files: int = 0
    tensors: int = 0
    skipped: int = 0
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Records an error in reading `path` and carries on, so that other files are scanned."""
        try:
            yield
        except OSError as error:
            self.errors.append(f"{path}: {error.strerror or error}")
        except (UsageError, ValueError) as error:
            self.errors.append(str(error))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="+",
        type=Path,
        help="a safetensors or .npy file, a folder of them, or a sharded checkpoint's index",
    )


def _as_floats(piece: Array) -> Array:
    """Converts a piece to a real dtype that the kernels take, in the machine's byte order."""
    native = piece.astype(np.float32 if piece.itemsize == 1 else piece.dtype.name, copy=False)
    return native.view(native.real.dtype) if native.dtype.kind == "c" else native


def _first_position(piece: Array, start: int, tensor: StoredTensor) -> tuple[int, ...]:
    if not tensor.shape:
        return ()
    with np.errstate(invalid="ignore"):  # NumPy would warn of signalling NaNs.
        places = start + np.flatnonzero(~np.isfinite(piece))
    if tensor.order == "F":
        places = np.ravel_multi_index(np.unravel_index(places, tensor.shape, "F"), tensor.shape)
    return tuple(map(int, np.unravel_index(places.min(), tensor.shape)))


def _scan(file: BinaryIO, tensor: StoredTensor, advance: Callable[[int], None]) -> Finding | None:
    assert tensor.dtype is not None
    finding = None
    buffer = np.empty(min(PIECE, tensor.size), tensor.dtype)
    file.seek(tensor.offset)
    for start in range(0, tensor.size, PIECE):
        piece = buffer[: tensor.size - start]
        if file.readinto(piece.view(np.uint8)) != piece.nbytes:  # type: ignore[attr-defined]
            raise UsageError(f"{file.name}: ended in the middle of {tensor.name}")
        _, (nans,), (infs,) = tw.gradient_report([_as_floats(piece)])
        if nans or infs:
            if finding is None:
                first = _first_position(piece, start, tensor)
                finding = Finding(
                    file.name, tensor.name, piece.dtype.name, tensor.shape, first=first
                )
            elif tensor.order == "F":
                finding.first = min(finding.first, _first_position(piece, start, tensor))
            finding.nan_count += int(nans)
            finding.inf_count += int(infs)
        advance(piece.nbytes)
    return finding


def _contents(paths: list[Path], report: Report) -> dict[Path, list[StoredTensor]]:
    """Lists each file's tensors that can hold NaN or Inf. A file named twice counts once."""
    files: dict[Path, Path] = {}
    for path in paths:
        with report.reading(path):
            for entry in files_in(path) if path.is_dir() else [path]:
                with report.reading(entry):
                    files |= {shard.absolute(): shard for shard in shards_of(entry)}
    contents, catalogue = {}, Catalogue()
    for path in files.values():
        with report.reading(path):
            tensors = catalogue.tensors_of(path)
            contents[path] = [tensor for tensor in tensors if tensor.dtype is not None]
            report.skipped += len(tensors) - len(contents[path])
    return contents


def _scan_all(contents: dict[Path, list[StoredTensor]], report: Report) -> None:
    sizes = (
        t.size * t.dtype.itemsize for ts in contents.values() for t in ts if t.dtype is not None
    )
    bar = FileProgress(len(contents), sum(sizes))
    with bar:
        for path, tensors in contents.items():
            bar.next_file(path.name)
            with report.reading(path), path.open("rb") as file:
                for tensor in tensors:
                    if finding := _scan(file, tensor, bar.add_bytes):
                        report.findings.append(finding)
                    report.tensors += 1
                report.files += 1


def _print(report: Report) -> None:
    for found in report.findings:
        print(
            f"{printable(found.file)}: {printable(found.tensor)} "
            f"({found.dtype} {list(found.shape)}): "
            f"{found.nan_count} NaN, {found.inf_count} Inf, first at {list(found.first)}"
        )
    if report.files:
        skipped = f"; skipped {report.skipped} whose dtype has neither" if report.skipped else ""
        print(
            f"NaN or Inf in {len(report.findings)} of {counted(report.tensors, 'tensor')}, "
            f"from {counted(report.files, 'file')}{skipped}"
        )


def run(args: argparse.Namespace) -> int:
    report = Report()
    _scan_all(_contents(args.files, report), report)
    if args.json:
        print_json(asdict(report))
    else:
        _print(report)
    for error in report.errors:
        print(f"tilewright scan: {printable(error)}", file=sys.stderr)
    return 2 if report.errors else int(bool(report.findings))
