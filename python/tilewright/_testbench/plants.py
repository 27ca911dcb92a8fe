"""A special value at a stated place in an input."""

import re
from dataclasses import dataclass

import numpy as np

from tilewright._testbench.raw_files import rounded
from tilewright._testbench.tolerance import limits
from tilewright._testbench.wording import commas
from tilewright._types import Array

_VALUE = r"0x[0-9a-f]{1,8}|-?(?:nan|inf|max|[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)"
_FORM = re.compile(rf"(\w+):(-?[0-9]{{1,18}}(?:,-?[0-9]{{1,18}})*)=({_VALUE})")


@dataclass(frozen=True)
class Plant:
    input: str
    position: tuple[int, ...]
    """A negative index counts from the end."""
    value: str
    """A number, nan, inf or max (the largest finite value), with or without a minus; or 0xBITS."""

    @staticmethod
    def parse(text: str) -> "Plant":
        parts = _FORM.fullmatch(text.lower().replace("=+", "="))
        if not parts:
            raise ValueError(
                "must be INPUT:INDEX=VALUE with nan, inf, -inf, max, -max, a number or 0xBITS, "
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
        if self.value.startswith("0x"):
            bits = int(self.value, 16)
            if bits.bit_length() > 8 * array.itemsize:
                raise ValueError(f"--plant {self}: {array.dtype} has {8 * array.itemsize} bits")
            array.view(f"u{array.itemsize}")[self.position] = bits
            return
        size = self.value.lstrip("-")
        number = float(limits(array.dtype.name).max if size == "max" else size)
        signed = np.copysign([number], -1 if self.value[0] == "-" else 1)
        array[self.position] = rounded(signed, array.dtype.name)[0]
