"""What the test bench needs to know of an operator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np

import tilewright as tw
from tilewright._adapter import NUMPY_DTYPES
from tilewright._testbench.guesses import Prediction, Region
from tilewright._testbench.hardware import BLOCK_BYTES, MAX_REPEATS, VECTOR_BYTES, Hardware
from tilewright._testbench.plants import Plant
from tilewright._testbench.raw_files import RawFile, doubles
from tilewright._testbench.tolerance import Exact
from tilewright._testbench.wording import commas
from tilewright._types import Array, Tensor

FLOATS = ("float32", "float16", "bfloat16")

Shape: TypeAlias = tuple[int, ...]
Arrays: TypeAlias = dict[str, Array]
_Self = TypeVar("_Self", bound="Operator")


class Edge(NamedTuple):
    """A sample that `verify` tries, and the reason in a few words."""

    shape: Shape
    why: str
    plants: tuple[Plant, ...] = ()
    hides_golden: bool = False


@dataclass(frozen=True)
class Operator:
    """An operator at one shape and dtype."""

    shape: Shape
    dtype: str

    name: ClassVar[str]
    axes: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    default_dtype: ClassVar[str] = "float32"
    planned_for: ClassVar[str] = "dense, aligned tensors"
    """What the plan assumes beyond the shape. Other calls may take other kernels."""

    @classmethod
    def configure(cls: type[_Self], shape: Shape | None, dtype: str | None) -> _Self:
        if shape is None or len(shape) != len(cls.axes.split(",")):
            given = "none" if shape is None else commas(shape)
            raise ValueError(f"{cls.name}: --shape must be {cls.axes}, got {given}")
        if math.prod(max(size, 1) for size in shape) >= 2**56:
            raise ValueError(f"{cls.name}: the sizes in --shape must multiply to less than 2^56")
        return cls(shape, dtype or cls.default_dtype)

    def plan_arguments(self) -> tuple[object, ...]:
        """What the extension's plans take before the hardware."""
        return (*self.shape, self.dtype)


class Sampled(Operator, ABC):
    """One that has a sample folder. Inputs go by the names of the function's arguments."""

    @abstractmethod
    def files(self) -> dict[str, RawFile]: ...

    def unread_files(self) -> list[RawFile]:
        """Files of zeros that an NPU's runner expects."""
        return []

    @abstractmethod
    def result_file(self) -> RawFile:
        """The golden file, where there is one. Every result is laid out like it."""

    @abstractmethod
    def random_values(self, random: np.random.Generator) -> Arrays:
        """Inputs on which mistakes show. The caller rounds them to their files' dtypes."""

    @classmethod
    @abstractmethod
    def edges(cls, dtype: str, hardware: Hardware) -> list[Edge]:
        """The plainest comes first, because a mistake is easiest to name there."""

    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Our own operator. A GPU may still be at work when it returns."""
        result: Tensor = getattr(tw, self.name)(**inputs)
        return result

    def lay_out(self, result: Array) -> Array:
        """Our operator's result as `result_file` holds it."""
        return result

    def plant(self, inputs: Arrays, plant: Plant) -> None:
        plant.put(inputs)

    def validate(self, inputs: Arrays) -> None:
        """Raises IndexError for an input named `index` that is out of range."""


class Graded(Sampled):
    """One whose sample folder has a golden file."""

    result_axes: ClassVar[tuple[str, ...]] = ("row", "column")
    streamed: ClassVar[tuple[str, ...]] = ()
    """The inputs that have the operator's dtype, and that a kernel reads row by row."""

    @classmethod
    @abstractmethod
    def shapes_for(cls, elements: Mapping[str, int]) -> Iterator[Shape]:
        """The shapes to try on files with these counts, by input and as "golden". None is 0."""

    def decode(self, inputs: Arrays) -> Arrays:
        """What `formula` takes: the numbers that the files stand for, in float64."""
        return {name: doubles(array) for name, array in inputs.items()}

    @abstractmethod
    def formula(self, values: Arrays) -> Exact: ...

    def mistakes(self, inputs: Arrays, values: Arrays) -> Iterator[Prediction | Region]:
        """Those that are particular to this operator."""
        return iter(())

    def part(self, inputs: Arrays, position: Shape) -> "Part":
        """A smaller problem that gives the elements around one position of the result."""
        rows = window(position[0], self.shape[0], math.prod(self.shape[1:]))
        op = replace(self, shape=(rows.stop - rows.start, *self.shape[1:]))
        return Part(op, {name: array[rows] for name, array in inputs.items()}, (rows,))


class Part(NamedTuple):
    op: Graded
    inputs: Arrays
    window: tuple[slice, ...]
    """Where its result lies in the whole one."""


def window(index: int, length: int, elements_each: int) -> slice:
    """A stretch of an axis that holds `index`. It starts at 0 if it can, as some mistakes need."""
    count = min(max(2**18 // max(elements_each, 1), 8), length)
    start = 0 if index < count // 2 else min(index, length - count)
    return slice(start, start + count)


class Summing(Graded):
    """One that sums along an axis of its inputs, which a kernel may cover wrongly."""

    term_noun: ClassVar[str]

    @abstractmethod
    def terms(self, values: Arrays, position: Shape) -> Array:
        """What each step along that axis adds to one element of the result."""

    @abstractmethod
    def weighted(self, values: Arrays, weights: Array) -> Exact:
        """The result if each step along that axis counted so many times."""


def away_from_zero(random: np.random.Generator, shape: Shape) -> Array:
    """Each row has its own mean and scale, so that a lost term or another row's value shows."""
    per_row = (*shape[:-1], 1)
    mean = random.uniform(1, 2, per_row) * random.choice([-1, 1], per_row)
    scale = 2.0 ** random.integers(-3, 4, per_row)
    values: Array = (random.standard_normal(shape, np.float32) + mean) * scale
    return values


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def matrix_edges(dtype: str, hardware: Hardware, large: Plant) -> list[Edge]:
    """For a kernel that deals rows out to cores. Most have one awkward axis, to tell bugs apart.

    `large` plants a value that float16 cannot hold.
    """
    itemsize = NUMPY_DTYPES[dtype].itemsize
    block, vector = BLOCK_BYTES // itemsize, VECTOR_BYTES // itemsize
    buffer = max(hardware.fast_memory // itemsize // vector, 1) * vector
    even, most = math.lcm(*hardware.core_counts, 16), max(hardware.core_counts)
    edges = [
        Edge((even, vector), "aligned on every axis"),
        Edge((even, block), "rows of one 32-byte block"),
        Edge((even, 2 * block + 1), "two blocks and one element"),
        Edge((even, 3 * block - 1), "one short of three blocks"),
        Edge((even, block - 1), "rows shorter than a block"),
        Edge((even, vector - 1), "one short of a 256-byte vector"),
        Edge((even, vector + 1), "a vector and one element"),
        Edge((even, vector + block), "a vector and one block"),
    ]
    for cores in hardware.core_counts:
        edges += [
            Edge((cores, 2 * block), f"one row for each of {cores} cores"),
            Edge((cores + 1, 2 * block), f"one row more than {cores} cores"),
            Edge((max(cores - 1, 1), 2 * block), f"one row fewer than {cores} cores"),
            Edge((cores * 17, block), f"a short last step on {cores} cores"),
        ]
    if dtype != "float16":
        edges.append(Edge((even, block), "a value beyond float16's range", (large,)))
    awkward = (most + 5, 3 * vector + block + 3)
    return [
        *edges,
        Edge((most * 21 - 9, block), "the last core gets fewer rows"),
        Edge((7, 4 * vector), "most cores get no row"),
        Edge((1, 2 * vector), "a single row"),
        Edge(awkward, "awkward on both axes"),
        Edge(awkward, "the same with a false golden file", hides_golden=True),
        Edge((4099, 3), "thousands of tiny rows"),
        Edge((even, 1), "a single column"),
        Edge((1, 1), "a single element"),
        Edge((5, 1000), "rows of 1000"),
        Edge((3, 4096), "rows of 4096"),
        Edge((2, (MAX_REPEATS + 1) * vector), f"over {MAX_REPEATS} vectors in a row"),
        Edge((2, buffer + block + 1), "a row longer than the buffer"),
    ]
