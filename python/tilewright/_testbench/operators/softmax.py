"""softmax_grad and softmax_grad_front on the test bench."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping

import numpy as np

from tilewright._testbench.guesses import Prediction, Region
from tilewright._testbench.hardware import Hardware, padded_length
from tilewright._testbench.operators.base import (
    Arrays,
    Edge,
    Shape,
    Summing,
    away_from_zero,
    divisors,
    matrix_edges,
)
from tilewright._testbench.plants import Plant
from tilewright._testbench.raw_files import RawFile
from tilewright._testbench.tolerance import Exact, one_way_losses, slack_of_sum
from tilewright._types import Array


def _row_sums(terms: Array) -> Exact:
    """Of shape [rows, 1]."""
    sizes = np.abs(terms)
    magnitude = sizes.sum(1, keepdims=True)
    losses = one_way_losses(sizes, magnitude, 1).sum(1, keepdims=True)
    return Exact(terms.sum(1, keepdims=True), slack_of_sum(magnitude, terms.shape[1]) + losses)


class _Softmax(Summing):
    axes, term_noun, streamed = "ROWS,COLS", "column", ("dy", "y")
    planned_for = "dense, aligned tensors and dim=-1"

    def files(self) -> dict[str, RawFile]:
        return {
            "dy": RawFile("input/input_x.bin", self.dtype, self.shape),
            "y": RawFile("input/input_y.bin", self.dtype, self.shape),
        }

    def unread_files(self) -> list[RawFile]:
        return [RawFile("input/workspace.bin", "uint8", (4096,))]

    def random_values(self, random: np.random.Generator) -> Arrays:
        cols = self.shape[1]
        weights = np.exp(random.standard_normal(self.shape, np.float32))
        if cols > 0:
            # Kernels lose terms at the ends of a row, so those matter however long the row is.
            weights[:, [0, -1]] += cols / 8
        y = weights / weights.sum(1, np.float64, keepdims=True)
        return {"dy": away_from_zero(random, self.shape), "y": y}

    @classmethod
    def edges(cls, dtype: str, hardware: Hardware) -> list[Edge]:
        return matrix_edges(dtype, hardware, Plant("dy", (0, 0), "1e6"))

    @abstractmethod
    def from_sums(self, values: Arrays, sums: Exact) -> Exact:
        """The result, given each row's sum of dy * y."""

    def formula(self, values: Arrays) -> Exact:
        return self.from_sums(values, _row_sums(values["dy"] * values["y"]))

    def weighted(self, values: Arrays, weights: Array) -> Exact:
        return self.from_sums(values, _row_sums(values["dy"] * values["y"] * weights))

    def mistakes(self, inputs: Arrays, values: Arrays) -> Iterator[Prediction | Region]:
        dy, y = values["dy"], values["y"]
        yield Prediction(
            "sum of dy alone",
            "the sum is of dy, where it should be of dy * y",
            self.from_sums(values, _row_sums(dy)),
        )
        cols = self.shape[1]
        spare = padded_length(cols, inputs["y"].itemsize) - cols
        if spare:
            terms = np.append(dy * y, np.full(spare, np.nan))
            windows = np.lib.stride_tricks.sliding_window_view(terms, cols + spare)[::cols]
            yield Prediction(
                "sum reads past the row",
                f"the sum takes whole 32-byte blocks, and so {spare} of the next row's terms",
                self.from_sums(values, _row_sums(windows)),
                has_gaps=True,
            )
        yield Prediction(
            "sum not reset",
            "each row's sum starts from the previous row's, where it should start from zero",
            self.from_sums(values, _row_sums(dy * y).rearranged(lambda sums: sums.cumsum(0))),
        )


class SoftmaxGrad(_Softmax):
    name = "softmax_grad"

    def result_file(self) -> RawFile:
        return RawFile("output/golden.bin", self.dtype, self.shape)

    @classmethod
    def shapes_for(cls, elements: Mapping[str, int]) -> Iterator[Shape]:
        return ((rows, elements["y"] // rows) for rows in divisors(elements["y"]))

    def from_sums(self, values: Arrays, sums: Exact) -> Exact:
        dy, y = values["dy"], values["y"]
        return Exact(y * (dy - sums.value), np.abs(y) * (sums.slack + slack_of_sum(np.abs(dy), 1)))

    def terms(self, values: Arrays, position: Shape) -> Array:
        row = position[0]
        terms: Array = -values["y"][position] * values["dy"][row] * values["y"][row]
        return terms

    def mistakes(self, inputs: Arrays, values: Arrays) -> Iterator[Prediction | Region]:
        yield from super().mistakes(inputs, values)
        dy, y = values["dy"], values["y"]
        yield Prediction(
            "dy and y swapped",
            "dy and y are swapped: input_x.bin holds dy, and input_y.bin holds y",
            self.formula({"dy": y, "y": dy}),
        )
        sums = _row_sums(dy * y)
        yield Prediction(
            "sum not multiplied by y",
            "the result is y * dy - sum, where it should be y * (dy - sum)",
            Exact(y * dy - sums.value, np.broadcast_to(2 * sums.slack, self.shape)),
        )
        yield Prediction(
            "whole sum left out",
            "the result is y * dy: nothing is subtracted, or the sum has no terms",
            self.weighted(values, np.zeros(1)),
        )
        rows, cols = self.shape
        for piece in (2**power for power in range(3, max(cols - 1, 0).bit_length())):
            pieces = np.pad(dy * y, ((0, 0), (0, -cols % piece))).reshape(-1, piece)
            spread = (np.repeat(part, piece).reshape(rows, -1) for part in _row_sums(pieces))
            yield Prediction(
                "sum for each tile",
                f"each tile of {piece} columns subtracts its own sum, and not the whole row's",
                self.from_sums(values, Exact(*(part[:, :cols] for part in spread))),
            )


class SoftmaxGradFront(_Softmax):
    name = "softmax_grad_front"
    COPIES = 8  # An NPU writes each sum across a 32-byte block.

    def result_file(self) -> RawFile:
        return RawFile("output/golden.bin", "float32", (self.shape[0], self.COPIES))

    @classmethod
    def shapes_for(cls, elements: Mapping[str, int]) -> Iterator[Shape]:
        rows = elements["golden"] // cls.COPIES
        yield rows, elements["y"] // max(rows, 1)

    def lay_out(self, result: Array) -> Array:
        return np.repeat(result, self.COPIES).reshape(-1, self.COPIES)

    def from_sums(self, values: Arrays, sums: Exact) -> Exact:
        return sums.rearranged(self.lay_out)

    def terms(self, values: Arrays, position: Shape) -> Array:
        terms: Array = values["dy"][position[0]] * values["y"][position[0]]
        return terms

    def mistakes(self, inputs: Arrays, values: Arrays) -> Iterator[Prediction | Region]:
        yield from super().mistakes(inputs, values)
        yield Region(
            "sum not repeated",
            f"only the first of each row's {self.COPIES} places holds the sum, where all should",
            np.arange(self.COPIES) > 0,
        )
