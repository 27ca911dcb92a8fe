"""A sum that leaves out its first or last terms, or takes some twice."""

from collections.abc import Iterator

import numpy as np

from tilewright._testbench.guesses import Prediction
from tilewright._testbench.operators.base import Summing
from tilewright._testbench.samples import Sample
from tilewright._testbench.tolerance import Comparison, last_place
from tilewright._testbench.wording import counted, the_last
from tilewright._types import Array


def wrong_coverage(sample: Sample, found: Comparison) -> Iterator[Prediction]:
    """The errors of a few elements tell how many terms are involved, whatever the tile's size."""
    op, probes = sample.op, found.probes(16)
    if not isinstance(op, Summing) or probes.size == 0:
        return
    positions = zip(*np.unravel_index(probes, found.got.shape), strict=True)
    terms = np.stack([op.terms(sample.values, position) for position in positions])
    length, noun, step = terms.shape[1], op.term_noun, np.arange(terms.shape[1])
    if length < 2 or (length > 256 and found.variety < 2):  # Some cut would fit any one value.
        return
    got, want, allowed = (
        part.flat[probes][:, None] for part in (found.got, found.want, found.allowed)
    )
    leeway = 4 * (allowed + last_place(got, op.result_file().dtype))

    def fitting(changes: Array) -> list[int]:
        """The best two columns of `changes` that would turn `want` into `got`."""
        misfit = (np.abs(want + changes - got) / leeway).max(0)
        return [
            int(column) for column in np.argsort(misfit, kind="stable")[:2] if misfit[column] < 1
        ]

    for column in fitting(-terms[:, :0:-1].cumsum(1)):
        lost = column + 1
        yield Prediction(
            "tail left out",
            f"the sum leaves out {the_last(lost, noun)} of {length}: "
            f"it stops after {length - lost}",
            op.weighted(sample.values, step < length - lost),
        )
    for column in fitting(-terms[:, :-1].cumsum(1)):
        lost = column + 1
        yield Prediction(
            "head left out",
            f"the sum leaves out the first {lost} of {counted(length, noun)}, "
            "as if it started late or each tile overwrote it",
            op.weighted(sample.values, step >= lost),
        )
    for tile in (2**power for power in range(2, length.bit_length())):
        twice = (step >= length - tile) & (step < length - length % tile)
        if length % tile and fitting(terms[:, twice].sum(1, keepdims=True)):
            yield Prediction(
                "terms counted twice",
                f"the last tile of {tile} steps back to stay in bounds, "
                f"and adds {counted(twice.sum(), noun)} again",
                op.weighted(sample.values, 1 + twice),
            )
