"""An operator with its inputs, and what they should give."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright._testbench.operators.base import Arrays, Graded, Sampled
from tilewright._testbench.plants import Plant
from tilewright._testbench.raw_files import rounded
from tilewright._testbench.tolerance import Exact, allowed_error
from tilewright._types import Array


@dataclass(frozen=True)
class Recipe:
    """All that is needed to make a sample again."""

    op: Sampled
    seed: int = 0
    plants: tuple[Plant, ...] = ()
    hides_golden: bool = False
    """Whether a command gets a false golden file, which shows if it takes its result from there."""

    def make(self) -> "Sample":
        files, values = self.op.files(), self.op.random_values(np.random.default_rng(self.seed))
        inputs = {
            name: np.ascontiguousarray(rounded(array, files[name].dtype))
            for name, array in values.items()
        }
        for plant in self.plants:
            self.op.plant(inputs, plant)
        return Sample(self.op, inputs, self)

    def describe(self) -> dict[str, object]:
        op = self.op
        fields = {"op": op.name, "shape": op.shape, "dtype": op.dtype, "seed": self.seed}
        return fields | ({"plant": list(map(str, self.plants))} if self.plants else {})


@dataclass(frozen=True)
class Sample:
    op: Sampled
    inputs: Arrays
    recipe: Recipe | None = None
    """None for one that was read from a folder."""

    @property
    def graded_op(self) -> Graded:
        assert isinstance(self.op, Graded)
        return self.op

    @cached_property
    def values(self) -> Arrays:
        with np.errstate(all="ignore"):
            return self.graded_op.decode(self.inputs)

    @cached_property
    def exact(self) -> Exact:
        with np.errstate(all="ignore"):
            return self.graded_op.formula(self.values)

    @cached_property
    def allowed(self) -> Array:
        return allowed_error(self.exact, self.op.result_file().dtype)

    @property
    def golden(self) -> Array:
        return rounded(self.exact.value, self.op.result_file().dtype)
