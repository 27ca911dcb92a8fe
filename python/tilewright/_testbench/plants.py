"""A special value at a stated place in an input."""

import re
from dataclasses import dataclass

import numpy as np

from tilewright._testbench.tolerance import limits
from tilewright._testbench.wording import commas
from tilewright._types import Array

_FORM = re.compile(r"(\w+):(-?[0-9]{1,18}(?:,-?[0-9]{1,18})*)=(-?(?:nan|inf|max))")


@dataclass(frozen=True)
class Plant:
    input: str
    position: tuple[int, ...]
    """A negative index counts from the end."""
    value: str
    """nan, inf or max, the dtype's largest finite value. A minus may come first."""

    @staticmethod
    def parse(text: str) -> "Plant":
        parts = _FORM.fullmatch(text.lower().replace("=+", "="))
        if not parts:
            raise ValueError(
                "must be INPUT:INDEX=VALUE with nan, inf, -inf, max or -max, "
                f"such as t0:-1=nan or dy:3,17=-inf; got {text!r}"
            )
        return Plant(parts[1], tuple(map(int, parts[2].split(","))), parts[3])

    def __str__(self) -> str:
        return f"{self.input}:{commas(self.position)}={self.value}"

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.position) and all(
            -size <= index < size for index, size in zip(self.position, shape, strict=True)
        )

    def target(self, inputs: dict[str, Array]) -> Array:
        if self.input not in inputs:
            raise ValueError(f"--plant {self}: the inputs are {', '.join(inputs)}")
        array = inputs[self.input]
        if not self.fits(array.shape):
            raise ValueError(f"--plant {self}: {self.input} has shape {list(array.shape)}")
        return array

    def put(self, inputs: dict[str, Array]) -> None:
        array = self.target(inputs)
        if array.dtype.kind in "iu":
            raise ValueError(f"--plant {self}: {self.input} holds integers")
        size = self.value.lstrip("-")
        number = float(limits(array.dtype.name).max if size == "max" else size)
        array[self.position] = np.copysign(number, -1 if self.value[0] == "-" else 1)
