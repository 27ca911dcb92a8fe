"""non_finite_check on the test bench. Its result is one flag, and it has no golden file."""

from collections.abc import Mapping

import numpy as np

import tilewright as tw
from tilewright._adapter import NUMPY_DTYPES
from tilewright._testbench.hardware import BLOCK_BYTES, VECTOR_BYTES, Hardware
from tilewright._testbench.operators.base import Arrays, Edge, Sampled, Shape, away_from_zero
from tilewright._testbench.plants import Plant
from tilewright._testbench.raw_files import RawFile
from tilewright._types import Tensor


class NonFiniteCheck(Sampled):
    name, axes = "non_finite_check", "one length for each tensor"

    @classmethod
    def configure(cls, shape: Shape | None, dtype: str | None) -> "NonFiniteCheck":
        if shape is None or sum(shape) >= 2**56:
            raise ValueError(f"{cls.name}: --shape must be {cls.axes}, less than 2^56 in all")
        return cls(shape, dtype or cls.default_dtype)

    def plan_arguments(self) -> tuple[object, ...]:
        return ([file.size for file in self.files().values()],)

    def files(self) -> dict[str, RawFile]:
        lengths = enumerate(self.shape)
        return {f"t{i}": RawFile(f"input_t{i}.bin", self.dtype, (n,)) for i, n in lengths}

    def result_file(self) -> RawFile:
        return RawFile("flag", "float32", (1,))

    def random_values(self, random: np.random.Generator) -> Arrays:
        return {name: away_from_zero(random, file.shape) for name, file in self.files().items()}

    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return tw.non_finite_check(inputs.values())

    @classmethod
    def edges(cls, dtype: str, hardware: Hardware) -> list[Edge]:
        itemsize = NUMPY_DTYPES[dtype].itemsize
        block, vector = BLOCK_BYTES // itemsize, VECTOR_BYTES // itemsize
        buffer, cores = max(hardware.fast_memory // itemsize, 1), hardware.core_counts[0]
        aligned, ragged = (4 * vector,), (4 * vector + block + 3,)
        several, long = (90, 17, 1025), (buffer + vector + 1,)
        places = [
            (aligned, 0, 0, "first"),
            (aligned, 0, -1, "last"),
            (aligned, 0, vector - 1, "at the end of a vector"),
            (aligned, 0, vector, "at the start of a vector"),
            (ragged, 0, -1, "last, in a short block"),
            (ragged, 0, -3, "first in a short block"),
            (ragged, 0, -4, "in a block after the vectors"),
            ((1,), 0, 0, "as the only element"),
            (several, 0, 0, "in the first of three tensors"),
            (several, 1, 0, "first in the middle tensor"),
            (several, 2, 512, "in the last of three tensors"),
            (((cores + 1) * vector,), 0, cores * vector, f"in what {cores} cores leave over"),
            (long, 0, buffer, "just past the buffer"),
            (long, 0, 1, "in the first of several steps"),
        ]
        extremes = (Plant("t0", (0,), "max"), Plant("t0", (1,), "max"), Plant("t2", (-1,), "-max"))
        many = (block + 1,) * (max(hardware.core_counts) + 2)
        full_nan = Plant("t0", (5,), hex(2 ** (8 * itemsize - 1) - 1))
        zeros = (Plant("t0", (0,), "0"), Plant("t0", (-1,), "-0"))
        ends = tuple(Plant(tensor, (at,), "inf") for tensor in ("t0", "t2") for at in (0, -1))
        return [
            Edge(aligned, "all finite"),
            *(
                Edge(
                    shape,
                    f"{word} {where}",
                    (Plant(f"t{tensor}", (index,), word.lower().lstrip("+")),),
                )
                for shape, tensor, index, where in places
                for word in ("NaN", "+Inf", "-Inf")
            ),
            Edge(aligned, "NaN with its sign set", (Plant("t0", (5,), "-nan"),)),
            Edge(aligned, "NaN with a full mantissa", (full_nan,)),
            Edge(several, "+Inf in four places", ends),
            Edge((5, 0, 64), "NaN after an empty tensor", (Plant("t2", (0,), "nan"),)),
            Edge(
                many, "NaN in more tensors than cores", (Plant(f"t{len(many) - 1}", (0,), "nan"),)
            ),
            Edge(ragged, "all finite, with a short block"),
            Edge(several, "all finite, in three tensors"),
            Edge(long, "all finite, longer than the buffer"),
            Edge(aligned, "zeros of both signs", zeros),
            Edge(aligned, "the smallest subnormal", (Plant("t0", (0,), "0x1"),)),
            Edge(aligned, "the largest finite value", extremes[:1]),
            Edge(aligned, "the lowest finite value", (Plant("t0", (-1,), "-max"),)),
            Edge(several, "finite values whose sum overflows", extremes),
        ]
