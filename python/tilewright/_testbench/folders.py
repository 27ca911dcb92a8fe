"""Reading and writing whole sample folders."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright._adapter import NUMPY_DTYPES
from tilewright._checkpoint.staging import staged_folder
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.operators.base import Graded, Sampled, Shape
from tilewright._testbench.operators.finite import NonFiniteCheck
from tilewright._testbench.raw_files import require_replaceable, size_of
from tilewright._testbench.samples import Sample
from tilewright._testbench.swapping import is_vacant, swap_files

DESCRIPTION = "sample.json"
_LONGEST_DESCRIPTION = 2**20


@dataclass(frozen=True)
class Description:
    """What `sample.json` says."""

    op: str
    shape: Shape
    dtype: str


def read_description(folder: Path) -> Description | None:
    path = folder / DESCRIPTION
    size = size_of(path)
    if size is None:
        return None
    if size > _LONGEST_DESCRIPTION:
        raise ValueError(f"{path}: expected at most {_LONGEST_DESCRIPTION} bytes, got {size}")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f'{path}: expected an object with "op", "shape" and "dtype"')

    def refuse(key: str, expected: str) -> ValueError:
        got = json.dumps(fields[key])[:80] if key in fields else "none"
        return ValueError(f'{path}: "{key}" must be {expected}, got {got}')

    op, shape, dtype = map(fields.get, ("op", "shape", "dtype"))
    if not isinstance(op, str) or op not in SAMPLED:
        raise refuse("op", f"one of {', '.join(SAMPLED)}")
    if not isinstance(shape, list) or not all(type(n) is int and 0 <= n <= 2**48 for n in shape):
        raise refuse("shape", "a list of whole numbers from 0 to 2^48")
    if dtype not in SAMPLED[op].dtypes:
        raise refuse("dtype", f"one of {', '.join(SAMPLED[op].dtypes)}")
    if not shape or (
        SAMPLED[op] is not NonFiniteCheck and len(shape) != SAMPLED[op].axes.count(",") + 1
    ):
        raise refuse("shape", SAMPLED[op].axes)
    return Description(op, tuple(shape), dtype)


def _tensor_paths(folder: Path) -> dict[int, Path]:
    names = (re.fullmatch(r"input_t(0|[1-9][0-9]*)\.bin", path.name) for path in folder.iterdir())
    return {int(name[1]): folder / name[0] for name in names if name}


def numbered_tensors(folder: Path) -> dict[int, Path]:
    """The inputs of non_finite_check."""
    return {number: path for number, path in _tensor_paths(folder).items() if not is_vacant(path)}


def tensor_lengths(folder: Path, dtype: str) -> Shape:
    """The shape of a non_finite_check folder, from its files' sizes."""
    itemsize = NUMPY_DTYPES[dtype].itemsize
    lengths = []
    for number in range(max(numbered_tensors(folder), default=0) + 1):
        path = folder / f"input_t{number}.bin"
        size = size_of(path)
        if size is None or size % itemsize != 0:
            raise ValueError(
                f"{path}: expected a multiple of {itemsize} bytes ({dtype}), "
                + ("but the file is missing" if size is None else f"got {size} bytes")
            )
        lengths.append(size // itemsize)
    return tuple(lengths)


def sample_paths(op: Sampled, folder: Path) -> list[Path]:
    """The paths, present or not, of a sample of this operator, whatever its shape."""
    files = [*op.files().values(), *op.unread_files()]
    paths = [folder / file.name for file in files]
    if isinstance(op, Graded):
        paths.append(folder / op.result_file().name)
    if isinstance(op, NonFiniteCheck) and folder.is_dir():
        paths += [*_tensor_paths(folder).values(), folder / f"input_t{len(op.shape)}.bin"]
    return [*paths, folder / DESCRIPTION]


def read_sample(op: Sampled, folder: Path) -> Sample:
    if isinstance(op, NonFiniteCheck):
        for number, path in numbered_tensors(folder).items():
            if number >= len(op.shape):
                raise ValueError(
                    f"{path}: --shape has no length for it, only {len(op.shape)} in all"
                )
    files = {
        name: file
        for name, file in op.files().items()
        if not file.optional or (folder / file.name).exists()
    }
    golden = [op.result_file()] if isinstance(op, Graded) else []
    for file in [*files.values(), *golden]:  # before spending time on any
        file.require(folder / file.name)
    inputs = {name: file.read(folder / file.name) for name, file in files.items()}
    try:
        op.validate(inputs)
    except IndexError as error:
        raise ValueError(f"{folder / files['index'].name}: {error}") from None
    return Sample(op, inputs)


def contents_of(sample: Sample) -> dict[str, bytes]:
    """Each file of the sample's folder, by its relative path."""
    op, files = sample.op, sample.op.files()
    arrays = {files[name]: array for name, array in sample.inputs.items()}
    arrays |= {file: np.zeros(file.shape) for file in op.unread_files()}
    if isinstance(op, Graded):
        arrays[op.result_file()] = sample.golden
    contents = {file.name: file.encode(array) for file, array in arrays.items()}
    if sample.recipe:
        contents[DESCRIPTION] = json.dumps(sample.recipe.describe()).encode() + b"\n"
    return contents


def fill(folder: Path, contents: dict[str, bytes]) -> None:
    """For a folder that nobody else can see yet."""
    for name, data in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def write_folder(op: Sampled, folder: Path, contents: dict[str, bytes]) -> None:
    """A new folder appears whole. In one that exists, the sample changes and other files stay."""
    try:
        if folder.exists():
            _replace_sample(op, folder, contents)
        else:
            with staged_folder(folder.resolve(), replace=False) as staged:
                fill(staged, contents)
    except OSError as error:
        raise ValueError(f"{folder}: cannot be written: {error.strerror}") from None


def _replace_sample(op: Sampled, folder: Path, contents: dict[str, bytes]) -> None:
    """The folder itself must stay: it may hold a kernel's sources, or be the working one."""
    present = {str(p.relative_to(folder)) for p in sample_paths(op, folder) if os.path.lexists(p)}
    for name in sorted(present):
        require_replaceable(folder / name)
    swap_files(folder, contents, outdated=sorted(present - set(contents)))
