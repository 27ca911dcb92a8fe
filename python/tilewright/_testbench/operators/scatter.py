"""scatter_mean_div and scatter_mean on the test bench."""

from collections.abc import Iterator, Mapping

import numpy as np

import tilewright as tw
from tilewright._testbench.guesses import Prediction, Region
from tilewright._testbench.hardware import Hardware
from tilewright._testbench.operators.base import (
    Arrays,
    Edge,
    Graded,
    Part,
    Shape,
    Summing,
    away_from_zero,
    matrix_edges,
    window,
)
from tilewright._testbench.plants import Plant
from tilewright._testbench.raw_files import OTHER_HALF, RawFile, doubles, rounded
from tilewright._testbench.tolerance import Exact, limits, one_way_losses, slack_of_sum
from tilewright._testbench.wording import the_last
from tilewright._types import Array, Tensor

_LARGE = Plant("src", (0, 0), "1e6")


def _divided(sums: Exact, divisor: Array) -> Exact:
    return Exact(sums.value / divisor[:, None], sums.slack / np.abs(divisor)[:, None])


def _one_for_zero(count: Array) -> Array:
    return np.where(count == 0, 1, count)


def _division_mistakes(sums: Exact, count: Array) -> Iterator[Prediction]:
    yield Prediction(
        "division by zero",
        "a count of zero is divided by, where it should be taken as 1",
        _divided(sums, count),
    )
    yield Prediction("not divided", "nothing is divided by its count", sums)
    yield Prediction(
        "count off by one", "the divisor is the count plus 1", _divided(sums, count + 1)
    )
    for epsilon in (1e-5, 1e-6, 1e-7, 1e-8):
        yield Prediction(
            "epsilon in the divisor",
            f"the divisor is the count plus {epsilon:g}, where only a zero should change, to 1",
            _divided(sums, count + epsilon),
        )
    for dtype in OTHER_HALF:
        yield Prediction(
            "count in 16 bits",
            f"the count is rounded to {dtype}",
            _divided(sums, doubles(rounded(_one_for_zero(count), dtype))),
            variant=dtype,
        )
    for dtype in ("int16", "uint16") if count.max(initial=0) >= 2**15 else ():
        yield Prediction(
            "count in 16 bits",
            f"the count wraps around, as in {dtype}",
            _divided(sums, doubles(_one_for_zero(count.astype(np.int64).astype(dtype)))),
            variant="wraps",
        )


class ScatterMeanDiv(Graded):
    name, axes, streamed = "scatter_mean_div", "ROWS,COLS", ("src",)

    def files(self) -> dict[str, RawFile]:
        return {
            "src": RawFile("input/src.bin", self.dtype, self.shape),
            "count": RawFile("input/count.bin", "float32", self.shape[:1]),
        }

    def result_file(self) -> RawFile:
        return RawFile("output/golden.bin", self.dtype, self.shape)

    @classmethod
    def shapes_for(cls, elements: Mapping[str, int]) -> Iterator[Shape]:
        yield elements["count"], elements["src"] // elements["count"]

    def random_values(self, random: np.random.Generator) -> Arrays:
        count = random.integers(2, 12, self.shape[0])
        count[1::5] = 0
        count[2::7] = 2049 + 2 * random.integers(0, 1000, count[2::7].size)  # 16 bits round these.
        count[3::11] = 1
        count[4::13] = 70_001  # float16 overflows.
        return {"src": away_from_zero(random, self.shape), "count": count}

    @classmethod
    def edges(cls, dtype: str, hardware: Hardware) -> list[Edge]:
        return matrix_edges(dtype, hardware, _LARGE)

    def _sums(self, values: Arrays) -> Exact:
        return Exact(values["src"], slack_of_sum(np.abs(values["src"]), 1))

    def formula(self, values: Arrays) -> Exact:
        return _divided(self._sums(values), _one_for_zero(values["count"]))

    def mistakes(self, inputs: Arrays, values: Arrays) -> Iterator[Prediction | Region]:
        sums, count = self._sums(values), values["count"]
        yield from _division_mistakes(sums, count)
        yield Prediction(
            "zero count gives zero",
            "a row whose count is zero becomes zero, where it should be copied",
            _divided(sums, np.where(count == 0, np.inf, count)),
        )
        yield Prediction(
            "multiplied by the count",
            "rows are multiplied by their counts, where they should be divided",
            _divided(sums, 1 / _one_for_zero(count)),
        )
        yield Prediction(
            "count read as int32",
            "count.bin is read as int32, but it holds float32",
            self.formula(values | {"count": doubles(inputs["count"].view(np.int32))}),
        )
        yield Prediction(
            "first row's count",
            "every row is divided by the first row's count",
            self.formula(values | {"count": np.broadcast_to(count[:1], count.shape)}),
        )
        for shift, which in [(1, "previous"), (-1, "next")]:
            yield Prediction(
                "another row's count",
                f"each row is divided by the {which} row's count",
                self.formula(values | {"count": np.roll(count, shift)}),
                variant=which,
            )
        yield Region(
            "zero count mishandled",
            "only rows whose count is zero are wrong: they should be copied",
            (count == 0)[:, None],
        )


class ScatterMean(Summing):
    name, axes, streamed = "scatter_mean", "ROWS,COLS,SEGMENTS", ("src",)
    planned_for = "dense, aligned tensors, dim=0, an unsorted index and deterministic=True"
    result_axes, term_noun = ("segment", "column"), "row"

    def files(self) -> dict[str, RawFile]:
        return {
            "src": RawFile("input/src.bin", self.dtype, self.shape[:2]),
            "index": RawFile("input/index.bin", "int32", self.shape[:1]),
        }

    def result_file(self) -> RawFile:
        return RawFile("output/golden.bin", self.dtype, (self.shape[2], self.shape[1]))

    @classmethod
    def shapes_for(cls, elements: Mapping[str, int]) -> Iterator[Shape]:
        cols = elements["src"] // elements["index"]
        yield elements["index"], cols, elements["golden"] // max(cols, 1)

    def random_values(self, random: np.random.Generator) -> Arrays:
        rows, cols, segments = self.shape
        if rows == 0:
            return {"src": np.zeros((0, cols)), "index": np.zeros(0)}
        if not 0 < segments <= 2**31:
            raise ValueError(f"{self.name}: SEGMENTS must be from 1 to 2^31, got {segments}")
        # Segments 1, 5, 9 and so on stay empty, and the first gets over a third of the rows.
        index = random.integers(0, segments, rows)
        index[(index % 4 == 1) | (random.random(rows) < 1 / 3)] = 0
        index[-1] = segments - 1
        # Each column has its own mean, so that a segment's mean is not near zero.
        src = away_from_zero(random, (cols, rows)).T
        # Kernels lose the first and last rows, so those matter however crowded their segments are.
        src[[0, -1]] *= 8
        return {"src": src, "index": index}

    @classmethod
    def edges(cls, dtype: str, hardware: Hardware) -> list[Edge]:
        edges = [
            edge._replace(shape=(*edge.shape, -(-edge.shape[0] // 5)))
            for edge in matrix_edges(dtype, hardware, _LARGE)
        ]
        return [
            *edges,
            Edge((10_007, 16, 3), "thousands of rows in a segment"),
            Edge((100_003, 1, 3), "a count beyond 16 bits"),
            Edge((100, 32, 1), "a single segment"),
            Edge((30, 32, 301), "most segments are empty"),
            Edge((200, 1, 70_001), "indices beyond 16 bits"),
            Edge((500, 16, hardware.fast_memory // 64 + 1), "more sums than the buffer holds"),
        ]

    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return tw.scatter_mean(inputs["src"], inputs["index"], 0, dim_size=self.shape[2])

    def validate(self, inputs: Arrays) -> None:
        index, segments = inputs["index"], self.shape[2]
        for at in np.flatnonzero((index < 0) | (doubles(index) >= segments))[:1]:
            raise IndexError(
                f"{self.name}: index[{at}] must be in [0, {segments}), got {index[at]}"
            )

    def decode(self, inputs: Arrays) -> Arrays:
        return {"src": doubles(inputs["src"]), "index": inputs["index"].astype(np.int64)}

    def part(self, inputs: Arrays, position: Shape) -> Part:
        rows, cols, segments = self.shape
        kept = window(position[1], cols, rows + segments)
        op = ScatterMean((rows, kept.stop - kept.start, segments), self.dtype)
        return Part(op, inputs | {"src": inputs["src"][:, kept]}, (slice(None), kept))

    def _counts(self, index: Array) -> Array:
        return doubles(np.bincount(index, minlength=self.shape[2]))

    def _sums(self, src: Array, index: Array) -> Exact:
        _, cols, segments = self.shape
        targets = (index[:, None] * cols + np.arange(cols)).ravel()

        def add_up(terms: Array) -> Array:
            sums = np.bincount(targets, terms.ravel(), segments * cols)
            return doubles(sums).reshape(segments, cols)

        sizes = np.abs(src)
        magnitude, counts = add_up(sizes), self._counts(index)[:, None]
        losses = add_up(one_way_losses(sizes, magnitude[index], 0))
        return Exact(add_up(src), slack_of_sum(magnitude, counts) + losses)

    def formula(self, values: Arrays) -> Exact:
        return _divided(self._sums(**values), _one_for_zero(self._counts(values["index"])))

    def terms(self, values: Arrays, position: Shape) -> Array:
        members = values["index"] == position[0]
        return np.where(members, values["src"][:, position[1]], 0) / max(members.sum(), 1)

    def weighted(self, values: Arrays, weights: Array) -> Exact:
        return self.formula(values | {"src": values["src"] * weights[:, None]})

    def mistakes(self, inputs: Arrays, values: Arrays) -> Iterator[Prediction | Region]:
        src, index = values["src"], values["index"]
        sums, count = self._sums(src, index), self._counts(index)
        yield from _division_mistakes(sums, count)
        for dtype in OTHER_HALF:
            most = 2 / float(limits(dtype).eps)
            yield Prediction(
                "count in 16 bits",
                f"rows are counted in {dtype}, where adding 1 stops working at {most:.0f}",
                _divided(sums, np.clip(count, 1, most)),
            )
        last_of_each = len(index) - 1 - np.unique(index[::-1], return_index=True)[1]
        kept = self._sums(src[last_of_each], index[last_of_each])
        for result in (kept, _divided(kept, _one_for_zero(count))):
            yield Prediction(
                "rows overwrite each other",
                "each segment keeps only its last row: rows are stored, where they should be added",
                result,
            )
        rows = len(index)
        tiles = [*Hardware().core_counts, *(2**power for power in range(rows.bit_length()))]
        for lost in sorted({1, *(rows % tile for tile in tiles)} - {0, rows}):
            yield Prediction(
                "tail left out",
                f"the sums and the counts leave out {the_last(lost, 'row')} of {rows}",
                self.formula({"src": src[:-lost], "index": index[:-lost]}),
            )
        yield Region(
            "empty segments not cleared",
            "only segments that get no row are wrong: they should be zero",
            (count == 0)[:, None],
        )
