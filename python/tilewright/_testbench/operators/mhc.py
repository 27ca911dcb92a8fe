"""mhc_post on the test bench."""

from collections.abc import Iterator, Mapping

import numpy as np

from tilewright._testbench.guesses import Prediction, Region
from tilewright._testbench.hardware import Hardware
from tilewright._testbench.operators.base import (
    Arrays,
    Edge,
    Shape,
    Summing,
    away_from_zero,
    matrix_edges,
)
from tilewright._testbench.plants import Plant
from tilewright._testbench.raw_files import RawFile
from tilewright._testbench.tolerance import Exact, slack_of_sum
from tilewright._types import Array


def _mix(x: Array, h_res: Array, h_out: Array, h_post: Array) -> Array:
    mixed: Array = h_res.swapaxes(1, 2) @ x + h_post[:, :, None] * h_out[:, None, :]
    return mixed


class MhcPost(Summing):
    name, axes, default_dtype = "mhc_post", "T,n,D", "bfloat16"
    result_axes, term_noun = ("token", "stream", "column"), "stream"
    streamed = ("x", "h_out")

    def files(self) -> dict[str, RawFile]:
        tokens, n, width = self.shape
        return {
            "x": RawFile("input/x.bin", self.dtype, self.shape),
            "h_res": RawFile("input/h_res.bin", "float32", (tokens, n, n)),
            "h_out": RawFile("input/h_out.bin", self.dtype, (tokens, width)),
            "h_post": RawFile("input/h_post.bin", "float32", (tokens, n)),
        }

    def result_file(self) -> RawFile:
        return RawFile("output/golden.bin", self.dtype, self.shape)

    @classmethod
    def shapes_for(cls, elements: Mapping[str, int]) -> Iterator[Shape]:
        n = elements["x"] // elements["h_out"]
        yield elements["h_post"] // max(n, 1), n, elements["x"] // elements["h_post"]

    def random_values(self, random: np.random.Generator) -> Arrays:
        tokens, n, width = self.shape
        return {
            "x": away_from_zero(random, self.shape),
            "h_res": random.uniform(0.1, 1.9, (tokens, n, n)) / max(n, 1),
            "h_out": away_from_zero(random, (tokens, width)),
            "h_post": random.uniform(0.25, 2, (tokens, n)),
        }

    @classmethod
    def edges(cls, dtype: str, hardware: Hardware) -> list[Edge]:
        edges = [
            edge._replace(shape=(edge.shape[0], 4, edge.shape[1]))
            for edge in matrix_edges(dtype, hardware, Plant("x", (0, 0, 0), "1e6"))
        ]
        return edges + [Edge((9, n, 160), f"n = {n}") for n in (1, 2, 3, 6, 8)]

    def formula(self, values: Arrays) -> Exact:
        magnitude = _mix(**{name: np.abs(array) for name, array in values.items()})
        return Exact(_mix(**values), slack_of_sum(magnitude, self.shape[1] + 1))

    def terms(self, values: Arrays, position: Shape) -> Array:
        token, stream, column = position
        terms: Array = values["h_res"][token, :, stream] * values["x"][token, :, column]
        return terms

    def weighted(self, values: Arrays, weights: Array) -> Exact:
        return self.formula(values | {"h_res": values["h_res"] * weights[:, None]})

    def mistakes(self, inputs: Arrays, values: Arrays) -> Iterator[Prediction | Region]:
        h_res, h_post = values["h_res"], values["h_post"]
        yield Prediction(
            "h_res transposed",
            "h_res is applied the wrong way round: stream i takes h_res[j, i] * x[j], "
            "and not h_res[i, j] * x[j]",
            self.formula(values | {"h_res": h_res.swapaxes(1, 2)}),
        )
        yield Prediction(
            "h_res ignored",
            "x is added as it is, without h_res",
            self.formula(values | {"h_res": np.broadcast_to(np.eye(self.shape[1]), h_res.shape)}),
        )
        yield Prediction(
            "h_out left out",
            "the term h_post * h_out is left out",
            self.formula(values | {"h_post": np.zeros_like(h_post)}),
        )
        yield Prediction(
            "h_post ignored",
            "h_out is added as it is, without h_post",
            self.formula(values | {"h_post": np.ones_like(h_post)}),
        )
        for names in (["h_res"], ["h_post"], ["h_res", "h_post"]):
            first = {name: np.broadcast_to(values[name][:1], values[name].shape) for name in names}
            yield Prediction(
                "first token's coefficients",
                f"every token uses the first token's {' and '.join(names)}",
                self.formula(values | first),
                variant=" ".join(names),
            )
        if self.shape[1] > 1:
            yield self._in_place(values)

    def _in_place(self, values: Arrays) -> Prediction:
        x = values["x"].copy()
        for stream in range(self.shape[1]):
            x[:, stream] = _mix(**values | {"x": x})[:, stream]
        # Such a kernel may round each stream to 16 bits before it reads the stream again.
        rounding = 1 if self.dtype == "float32" else 2**14
        return Prediction(
            "streams overwritten",
            "each stream of x is overwritten with its result before the later streams have read it",
            Exact(x, rounding * self.formula(values | {"x": abs(x) + abs(values["x"])}).slack),
        )
