"""Reading and writing whole sample folders."""

import re
from pathlib import Path

import numpy as np

from tilewright._adapter import NUMPY_DTYPES
from tilewright.cli.command import UsageError
from tilewright.cli.operators import Arrays, Graded, NonFiniteCheck, Sampled
from tilewright.cli.raw_files import size_of


def numbered_tensors(folder: Path) -> dict[int, Path]:
    """The inputs of non_finite_check."""
    names = (re.fullmatch(r"input_t(0|[1-9][0-9]*)\.bin", path.name) for path in folder.iterdir())
    return {int(name[1]): folder / name[0] for name in names if name}


def tensor_lengths(folder: Path, dtype: str) -> tuple[int, ...]:
    """The shape of a non_finite_check folder, from its files' sizes."""
    itemsize = NUMPY_DTYPES[dtype].itemsize
    lengths = []
    for number in range(max(numbered_tensors(folder), default=0) + 1):
        path = folder / f"input_t{number}.bin"
        size = size_of(path)
        if size is None or size % itemsize != 0:
            raise UsageError(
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
        paths.append(folder / op.golden().name)
    if isinstance(op, NonFiniteCheck) and folder.is_dir():
        paths += [*numbered_tensors(folder).values(), folder / f"input_t{len(op.shape)}.bin"]
    return paths


def read_inputs(op: Sampled, folder: Path) -> Arrays:
    files = {
        name: file
        for name, file in op.files().items()
        if not file.optional or (folder / file.name).exists()
    }
    for file in files.values():  # before spending time on any
        file.require(folder / file.name)
    return {name: file.read(folder / file.name) for name, file in files.items()}


def write_sample(op: Sampled, folder: Path, seed: int) -> list[Path]:
    """Replaces any sample of this operator that the folder holds."""
    inputs = op.random_inputs(np.random.default_rng(seed))
    files = op.files()
    contents = {files[name]: array for name, array in inputs.items()}
    contents |= {file: np.zeros(file.shape) for file in op.unread_files()}
    if isinstance(op, Graded):
        contents[op.golden()] = op.reference(inputs).value

    written = [folder / file.name for file in contents]
    stale = set(sample_paths(op, folder)) - set(written)
    for file, array in contents.items():
        file.write(folder / file.name, array)
    for path in stale:
        path.unlink(missing_ok=True)
    return written
