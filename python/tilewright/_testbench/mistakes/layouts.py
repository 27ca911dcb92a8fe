"""Right values in wrong places: padded, transposed, repeated or shifted."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from tilewright._testbench.guesses import ENOUGH, Cause, Prediction
from tilewright._testbench.hardware import padded_length
from tilewright._testbench.raw_files import RawFile
from tilewright._testbench.samples import Sample
from tilewright._testbench.tolerance import Comparison
from tilewright._testbench.wording import counted, the_first
from tilewright._types import Array

_PADDED = "rows padded to 32 bytes"


def _stride(file: RawFile) -> int:
    return padded_length(file.shape[-1], file.itemsize)


def _read_with_stride(array: Array, stride: int) -> Array:
    """What a kernel finds if it takes the rows to be `stride` apart."""
    rows, cols = array.size // array.shape[-1], array.shape[-1]
    memory = np.append(array, np.full(rows * (stride - cols), np.nan))
    return memory.reshape(rows, stride)[:, :cols].reshape(array.shape)


def _written_with_stride(array: Array, stride: int) -> Array:
    """What the start of the output holds if a kernel writes its rows `stride` apart."""
    rows = array.reshape(-1, array.shape[-1])
    memory = np.pad(rows, ((0, 0), (0, stride - rows.shape[1])), constant_values=np.nan)
    return memory.ravel()[: array.size].reshape(array.shape)


def padded_rows(sample: Sample) -> Iterator[Prediction]:
    op = sample.graded_op

    def text(file: RawFile, verb: str) -> str:
        return (
            f"rows of {file.shape[-1]} are {verb} {_stride(file)} apart, "
            "as if padded to 32 bytes, but the files have no padding"
        )

    results = {"written": sample.exact}
    files = {name: op.files()[name] for name in op.streamed}
    if uneven := [file for file in files.values() if _stride(file) > file.shape[-1] > 0]:
        misread = {
            name: _read_with_stride(sample.values[name], _stride(file))
            for name, file in files.items()
        }
        results["read and written"] = result = op.formula(sample.values | misread)
        yield Prediction(_PADDED, text(uneven[0], "read"), result, has_gaps=True, variant="read")
    file = op.result_file()
    if _stride(file) > file.shape[-1]:
        for verb, result in results.items():
            moved = result.rearranged(partial(_written_with_stride, stride=_stride(file)))
            yield Prediction(_PADDED, text(file, verb), moved, has_gaps=True, variant=verb)


def _shifted(array: Array, distance: int) -> Array:
    """Each element takes the value that belongs `distance` places later."""
    moved = np.roll(array.ravel(), -distance)
    moved[slice(-distance, None) if distance > 0 else slice(-distance)] = np.nan
    return moved.reshape(array.shape)


def misplaced(sample: Sample, found: Comparison) -> Iterator[Prediction]:
    exact, shape, axes = sample.exact, found.got.shape, sample.graded_op.result_axes
    row_size = found.got.size // shape[0]
    yield Prediction(
        "result transposed",
        f"the result is transposed: it is stored {axes[1]} by {axes[1]}, "
        f"where it should be {axes[0]} by {axes[0]}",
        exact.rearranged(lambda array: array.swapaxes(0, 1).reshape(shape)),
    )
    if found.variety < 2:
        return
    if period := int(found.wrong.argmax()) // row_size:
        yield Prediction(
            "offset not applied",
            f"the result keeps repeating {the_first(period, axes[0])}, "
            "as if every core or step read from the start",
            exact.rearranged(lambda array: array[np.arange(shape[0]) % period]),
        )

    # Each of a few wrong values votes for the distances to the nearest places where it is right.
    votes: Counter[int] = Counter()
    for probe in found.probes(ENOUGH):
        if value := found.got.flat[probe]:
            distances = np.flatnonzero(np.abs(found.want - value) <= found.allowed) - probe
            votes.update(distances[np.argsort(np.abs(distances))[:4096]].tolist())
    for distance, count in votes.most_common(3):
        if count > 1:
            rows, rest = divmod(abs(distance), row_size)
            amount = counted(abs(distance), "element") if rest else counted(rows, axes[0])
            direction = "later" if distance > 0 else "earlier"
            yield Prediction(
                "shifted",
                f"the values are shifted: each belongs {amount} {direction}",
                exact.rearranged(partial(_shifted, distance=distance)),
                has_gaps=True,
            )


def explain_size(file: RawFile, size: int) -> Cause | None:
    """Why a result's file may have `size` bytes, where it should have those of `file`."""
    cols, stride = file.shape[-1], _stride(file)
    if size == 0 or file.size == 0:
        return None
    if size * cols == file.size * stride:
        text = f"that is the size with rows of {cols} padded to {stride}; write them without gaps"
        return Cause(_PADDED, text)
    for itemsize in {2, 4, 8} - {file.itemsize}:
        if size * file.itemsize == file.size * itemsize:
            return Cause("wrong dtype", f"that is the size with {8 * itemsize}-bit elements")
    if size * cols == file.size:
        return Cause("one value a row", f"that is one value for each row, where {cols} are needed")
    return None
