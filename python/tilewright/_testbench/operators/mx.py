"""mx_matmul on the test bench, as CANN's A8W4 sample has it: e4m3 x e2m1 -> float32."""

import re
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright._formats import FORMATS
from tilewright._testbench.guesses import Prediction, Region
from tilewright._testbench.hardware import Hardware
from tilewright._testbench.operators.base import (
    Arrays,
    Edge,
    Operator,
    Part,
    Shape,
    Summing,
    window,
)
from tilewright._testbench.plants import Plant
from tilewright._testbench.raw_files import RawFile, doubles
from tilewright._testbench.tolerance import Exact, slack_of_sum
from tilewright._types import Array, Tensor

_MXFP4 = FORMATS["e2m1"]
_SCALE_OF_ONE = 127
_NAN_CODES = {"a": 0x7F, "a_scale": 0xFF, "b_scale": 0xFF}


def _value_of_each_code(dtype: type, codes: int = 256) -> Array:
    return doubles(np.arange(codes, dtype=np.uint8).view(dtype))


_E4M3 = _value_of_each_code(ml_dtypes.float8_e4m3fn)
_E5M2 = _value_of_each_code(ml_dtypes.float8_e5m2)
_E8M0 = _value_of_each_code(ml_dtypes.float8_e8m0fnu)
_E2M1 = _value_of_each_code(ml_dtypes.float4_e2m1fn, 16)
_INT4 = np.r_[0.0:8, -8:0]


class MxMatmul(Summing):
    name, axes, dtypes, term_noun = "mx_matmul", "M,N,K", ("float32",), "term"
    planned_for = 'dense, aligned tensors, e4m3 x e2m1 and precision="exact"'

    @classmethod
    def configure(cls, shape: Shape | None, dtype: str | None) -> "MxMatmul":
        if dtype not in (None, "float32"):
            raise ValueError(f"{cls.name}: here it is e4m3 x e2m1 -> float32, got --dtype {dtype}")
        return super().configure(shape, dtype)

    def plan_arguments(self) -> tuple[object, ...]:
        return self.shape

    def files(self) -> dict[str, RawFile]:
        m, n, k = self.shape
        scales = 2 * -(-_MXFP4.block_count(k) // 2)  # The samples pad them to whole pairs.
        return {
            "a": RawFile("input/a_8.bin", "uint8", (m, k), padded_to=32 if m == 1 else 1),
            "b": RawFile("input/b_4.bin", "uint8", (n, _MXFP4.data_bytes(k))),
            "a_scale": RawFile("input/a_scale.bin", "uint8", (m, scales)),
            "b_scale": RawFile("input/b_scale.bin", "uint8", (n, scales)),
            "bias": RawFile("input/bias.bin", "float32", (n,), optional=True),
        }

    def result_file(self) -> RawFile:
        return RawFile("golden/expected_data.bin", "float32", self.shape[:2])

    @classmethod
    def shapes_for(cls, elements: Mapping[str, int]) -> Iterator[Shape]:
        m = max(round((elements["golden"] * elements["a_scale"] / elements["b_scale"]) ** 0.5), 1)
        n = max(elements["golden"] // m, 1)
        even_k = 2 * (elements["b"] // n)
        return iter([(m, n, even_k), (m, n, max(even_k - 1, 0))])

    def random_values(self, random: np.random.Generator) -> Arrays:
        m, n, k = self.shape
        a = (random.standard_normal((m, k), np.float32) + 1) * 2.0 ** random.integers(-3, 7, (m, k))
        b = random.integers(0, 8, (n, k), np.uint8)
        # Kernels lose the last term, so it is large. So is its block's scale in a deep product.
        a[:, -1:], b[:, -1:] = random.uniform(128, 448, (m, 1)), b[:, -1:] | 4
        lift = max(k.bit_length() - 9, 0) // 2 * 2
        b[random.random((n, k)) < 0.25] |= 8
        b = np.pad(b, ((0, 0), (0, k % 2)))

        def scales(rows: int, lift: int) -> Array:
            # Rows lie far apart. Blocks lie close enough that each matters, yet neighbours differ.
            blocks = _MXFP4.block_count(k)
            codes = _SCALE_OF_ONE - 4 + 2 * random.integers(-1, 1, (rows, blocks))
            codes += np.arange(blocks) % 2 + random.integers(-12, 13, (rows, 1))
            codes[:, -1:] += lift
            return np.pad(codes, ((0, 0), (0, blocks % 2)), constant_values=_SCALE_OF_ONE)

        return {
            "a": a.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8),
            "b": b[:, ::2] | b[:, 1::2] << 4,
            "a_scale": scales(m, lift),
            "b_scale": scales(n, 0),
        }

    @classmethod
    def edges(cls, dtype: str, hardware: Hardware) -> list[Edge]:
        depths = {
            64: "one pair of scales",
            32: "one block, and a spare scale",
            96: "an odd number of blocks",
            33: "a block and one term",
            63: "an odd K: b ends in half a byte",
            65: "a pair of blocks and one term",
            100: "a short last block",
            31: "K shorter than a block",
            1: "K of 1",
            257: "256 and one term",
            1056: "1024 and one block",
        }
        cores = max(hardware.core_counts)
        return [
            Edge((32, 48, 128), "aligned on every axis"),
            Edge((64, 64, 64), "square"),
            *(Edge((32, 48, k), why) for k, why in depths.items()),
            *(Edge((m, 32, 128), f"M next to {m + 1 & ~7}") for m in (15, 17, 127, 129, 257)),
            *(Edge((32, n, 128), f"N next to {n + 1 & ~7}") for n in (7, 15, 17, 255, 257)),
            Edge((1, 48, 128), "a single row"),
            Edge((1, 6, 100), "a single row, which the file pads"),
            Edge((32, 1, 128), "a single column"),
            Edge((1, 1, 1), "a single element"),
            Edge((37, 53, 77), "awkward on every axis"),
            Edge((37, 53, 77), "the same with a false golden file", hides_golden=True),
            Edge((128 * cores + 1, 8, 32), f"more tiles along M than {cores} cores"),
            Edge((8, 128 * cores + 1, 32), f"more tiles along N than {cores} cores"),
            Edge((16, 16, 4096), "a deep product"),
            Edge((2, 3, hardware.fast_memory // 4 + 33), "more floats in K than fit the buffer"),
        ]

    def plant(self, inputs: Arrays, plant: Plant) -> None:
        array = plant.target(inputs)
        if plant.input not in _NAN_CODES or plant.value != "nan":
            raise ValueError(f"--plant {plant}: these formats allow only nan, in a or in a scale")
        array[plant.position] = _NAN_CODES[plant.input]

    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        a = tw.MXTensor(inputs["a"], inputs["a_scale"], "e4m3")
        b = tw.MXTensor(inputs["b"], inputs["b_scale"], "e2m1", k=self.shape[2])
        return tw.mx_matmul(a, b, bias=inputs.get("bias"))

    def decode(self, inputs: Arrays, a_table: Array = _E4M3, b_table: Array = _E2M1) -> Arrays:
        _, n, k = self.shape
        packed, block_of = inputs["b"], np.arange(k) // _MXFP4.block
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(n, 2 * packed.shape[1])[:, :k]
        return {
            "a": a_table[inputs["a"]] * _E8M0[inputs["a_scale"]][:, block_of],
            "b": b_table[codes] * _E8M0[inputs["b_scale"]][:, block_of],
            "bias": doubles(inputs.get("bias", np.zeros(n))),
        }

    def formula(self, values: Arrays) -> Exact:
        a, b, bias = values["a"], values["b"], values["bias"]
        magnitude = np.abs(a) @ np.abs(b).T + np.abs(bias)
        # A matrix unit may truncate as it adds each 16 terms, and those errors all go one way.
        truncation = self.shape[2] / 16 * 2.0**-23 * magnitude
        return Exact(a @ b.T + bias, slack_of_sum(magnitude, self.shape[2] + 1) + truncation)

    def part(self, inputs: Arrays, position: Shape) -> Part:
        m, n, k = self.shape
        rows, cols = window(position[0], m, max(k, 1024)), window(position[1], n, max(k, 1024))
        op = MxMatmul((rows.stop - rows.start, cols.stop - cols.start, k), self.dtype)
        kept = {name: array[rows if name[0] == "a" else cols] for name, array in inputs.items()}
        return Part(op, kept, (rows, cols))

    def terms(self, values: Arrays, position: Shape) -> Array:
        terms: Array = values["a"][position[0]] * values["b"][position[1]]
        return terms

    def weighted(self, values: Arrays, weights: Array) -> Exact:
        return self.formula(values | {"a": values["a"] * weights})

    def mistakes(self, inputs: Arrays, values: Arrays) -> Iterator[Prediction | Region]:
        yield Prediction(
            "nibbles swapped",
            "the halves of each byte of b are swapped: the low four bits hold the even element",
            self.formula(self.decode(inputs | {"b": inputs["b"] << 4 | inputs["b"] >> 4})),
        )
        yield Prediction(
            "a read as e5m2",
            "a is read as e5m2, but it holds e4m3",
            self.formula(self.decode(inputs, a_table=_E5M2)),
        )
        yield Prediction(
            "b read as int4",
            "b is read as integers, but it holds e2m1: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and a sign",
            self.formula(self.decode(inputs, b_table=_INT4)),
        )
        for which, table, codes in [("a", _E4M3, 8), ("b", _E2M1, 2)]:
            flushed = np.where(np.arange(len(table)) % (len(table) // 2) < codes, 0, table)
            yield Prediction(
                "subnormal codes lost",
                f"the subnormal codes of {which} are read as zero",
                self.formula(self.decode(inputs, **{f"{which}_table": flushed})),
                variant=which,
            )
        if "bias" in inputs:
            yield Prediction(
                "bias left out",
                "the bias is not added",
                self.formula(values | {"bias": np.zeros(1)}),
            )
        for names in (["a_scale"], ["b_scale"], ["a_scale", "b_scale"]):
            for misreadings in zip(*(self._misread(inputs[name]) for name in names), strict=True):
                name, text, _ = misreadings[0]
                scales = {key: read[2] for key, read in zip(names, misreadings, strict=True)}
                result = self.formula(self.decode(inputs | scales))
                text = f"in {' and '.join(names)}, {text}"
                yield Prediction(name, text, result, variant=re.sub(r"\d", "", text))

    def _misread(self, scales: Array) -> Iterator[tuple[str, str, Array]]:
        """Each way to pick the wrong scales, with its name and description."""
        rows, stored = scales.shape
        blocks, block = _MXFP4.block_count(self.shape[2]), np.arange(stored)
        for shift, which in [(1, "next"), (-1, "previous")]:
            # At the end of a row a kernel may wrap, stop, or run on into the neighbouring row.
            for moved in (
                scales[:, (block + shift) % blocks],
                scales[:, (block + shift).clip(0, blocks - 1)],
                np.roll(scales, -shift),
            ):
                yield "scales off by a block", f"each block takes the {which} block's scale", moved
        yield "scales off by a block", "the two scales of a pair are swapped", scales[:, block ^ 1]
        yield (
            "one scale for 64",
            "both blocks of a pair take its first scale",
            scales[:, block & ~1],
        )
        yield "one scale for 64", "a scale covers 64 terms, and not 32", scales[:, block // 2]
        yield "one scale for a row", "every block takes its row's first scale", scales[:, 0 * block]
        yield "scales ignored", "the scales are not applied", np.full_like(scales, _SCALE_OF_ONE)
        if blocks < stored:
            yield (
                "scale rows not padded",
                f"rows are read {blocks} apart, but they are padded to whole pairs: {stored}",
                scales.ravel()[: rows * blocks].reshape(rows, blocks),
            )


class MxQuantize(Operator):
    name, axes = "mx_quantize", "ROWS,K"


class MxDequantize(Operator):
    name, axes = "mx_dequantize", "ROWS,K"
