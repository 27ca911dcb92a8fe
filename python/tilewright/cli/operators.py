"""Each operator as the command line sees it: its shape, its plan and its sample folder."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import NUMPY_DTYPES, to_numpy
from tilewright._compare import Reference, Tolerance
from tilewright._formats import FORMATS
from tilewright._types import Array
from tilewright.cli.command import UsageError
from tilewright.cli.device import Device
from tilewright.cli.raw_files import RawFile

Arrays = dict[str, Array]
Tensors = dict[str, Any]  # arrays, or tensors on a GPU


@dataclass(frozen=True)
class Operator:
    """An operator at one shape and dtype."""

    shape: tuple[int, ...]
    dtype: str

    name: ClassVar[str]
    axes: ClassVar[str]
    default_dtype: ClassVar[str] = "float32"
    planned_for: ClassVar[str] = "dense, aligned tensors"
    """What the plan assumes beyond the shape. Other calls may take other kernels."""

    @classmethod
    def configure(cls, shape: tuple[int, ...] | None, dtype: str | None) -> Any:
        if shape is None or len(shape) != len(cls.axes.split(",")):
            given = "none" if shape is None else ",".join(map(str, shape))
            raise UsageError(f"{cls.name}: --shape must be {cls.axes}, got {given}")
        if math.prod(max(size, 1) for size in shape) >= 2**56:
            raise UsageError(f"{cls.name}: the sizes in --shape must multiply to less than 2^56")
        return cls(shape, dtype or cls.default_dtype)

    def plan_arguments(self) -> tuple[Any, ...]:
        """What the extension's plans take before the hardware."""
        return (*self.shape, self.dtype)


class Sampled(Operator, ABC):
    """One that has a sample folder. Inputs go by the names of the function's arguments."""

    @abstractmethod
    def files(self) -> dict[str, RawFile]: ...

    def call(self, inputs: Tensors) -> Any:
        """The operator alone. A GPU may still be at work when it returns."""
        return getattr(tw, self.name)(**inputs)

    def run(self, inputs: Arrays, device: Device) -> Array:
        """The result, laid out like the golden file."""
        result = self.call(device.put(inputs))
        tw.synchronize()  # which is where a GPU reports a bad index
        return to_numpy(result)

    def random_inputs(self, random: np.random.Generator) -> Arrays:
        return {
            name: random.standard_normal(file.shape, np.float32).astype(NUMPY_DTYPES[file.dtype])
            for name, file in self.files().items()
        }

    def unread_files(self) -> list[RawFile]:
        """Files of zeros that an NPU's runner expects."""
        return []


class Graded(Sampled):
    """One whose sample folder has a golden file."""

    @abstractmethod
    def golden(self) -> RawFile: ...

    @abstractmethod
    def tolerance(self) -> Tolerance: ...

    def reference(self, inputs: Arrays) -> Reference:
        pairs = getattr(_core, f"{self.name}_reference")(*map(inputs.get, self.files()))
        return Reference.from_pairs(pairs, self.golden().shape)


class SoftmaxGrad(Graded):
    name, axes = "softmax_grad", "ROWS,COLS"
    planned_for = "dense, aligned tensors and dim=-1"

    def files(self) -> dict[str, RawFile]:
        return {
            "dy": RawFile("input/input_x.bin", self.dtype, self.shape),
            "y": RawFile("input/input_y.bin", self.dtype, self.shape),
        }

    def unread_files(self) -> list[RawFile]:
        return [RawFile("input/workspace.bin", "uint8", (4096,))]

    def golden(self) -> RawFile:
        return RawFile("output/golden.bin", self.dtype, self.shape)

    def tolerance(self) -> Tolerance:
        return Tolerance(relative=1e-5)

    def random_inputs(self, random: np.random.Generator) -> Arrays:
        # As upstream's. A true softmax of a long row is so small that any result would pass.
        dtype = NUMPY_DTYPES[self.dtype]
        return {name: random.uniform(-1, 1, self.shape).astype(dtype) for name in self.files()}


class SoftmaxGradFront(SoftmaxGrad):
    name = "softmax_grad_front"
    COPIES = 8  # an NPU writes each sum across a 32-byte block

    def golden(self) -> RawFile:
        return RawFile("output/golden.bin", "float32", (self.shape[0], self.COPIES))

    def _copied(self, sums: Array) -> Array:
        return np.broadcast_to(sums[:, None], self.golden().shape)

    def run(self, inputs: Arrays, device: Device) -> Array:
        return self._copied(super().run(inputs, device))

    def reference(self, inputs: Arrays) -> Reference:
        pairs = _core.softmax_grad_front_reference(inputs["dy"], inputs["y"])
        return Reference(*map(self._copied, Reference.from_pairs(pairs, self.shape[:1])))


class NonFiniteCheck(Sampled):
    name, axes = "non_finite_check", "one length for each tensor"

    @classmethod
    def configure(cls, shape: tuple[int, ...] | None, dtype: str | None) -> Any:
        if shape is None or sum(shape) >= 2**56:
            raise UsageError(f"{cls.name}: --shape must be {cls.axes}, less than 2^56 in all")
        return cls(shape, dtype or cls.default_dtype)

    def plan_arguments(self) -> tuple[Any, ...]:
        return ([file.size for file in self.files().values()],)

    def files(self) -> dict[str, RawFile]:
        files = (RawFile(f"input_t{i}.bin", self.dtype, (n,)) for i, n in enumerate(self.shape))
        return {file.name: file for file in files}

    def call(self, inputs: Tensors) -> Any:
        return tw.non_finite_check(inputs.values())


class MhcPost(Graded):
    name, axes, default_dtype = "mhc_post", "T,n,D", "bfloat16"

    def files(self) -> dict[str, RawFile]:
        tokens, n, width = self.shape
        return {
            "x": RawFile("input/x.bin", self.dtype, self.shape),
            "h_res": RawFile("input/h_res.bin", "float32", (tokens, n, n)),
            "h_out": RawFile("input/h_out.bin", self.dtype, (tokens, width)),
            "h_post": RawFile("input/h_post.bin", "float32", (tokens, n)),
        }

    def golden(self) -> RawFile:
        return RawFile("output/golden.bin", self.dtype, self.shape)

    def tolerance(self) -> Tolerance:
        return Tolerance(places=1)


class ScatterMeanDiv(Graded):
    name, axes = "scatter_mean_div", "ROWS,COLS"

    def files(self) -> dict[str, RawFile]:
        return {
            "src": RawFile("input/src.bin", self.dtype, self.shape[:2]),
            "count": RawFile("input/count.bin", "float32", self.shape[:1]),
        }

    def golden(self) -> RawFile:
        return RawFile("output/golden.bin", self.dtype, self.shape)

    def tolerance(self) -> Tolerance:
        return Tolerance(places=2)

    def random_inputs(self, random: np.random.Generator) -> Arrays:
        count = random.integers(0, 10, self.shape[0]).astype(np.float32)
        return super().random_inputs(random) | {"count": count}


class ScatterMean(Graded):
    name, axes = "scatter_mean", "ROWS,COLS,SEGMENTS"
    planned_for = "dense, aligned tensors, dim=0, an unsorted index and deterministic=True"

    def files(self) -> dict[str, RawFile]:
        return {
            "src": RawFile("input/src.bin", self.dtype, self.shape[:2]),
            "index": RawFile("input/index.bin", "int32", self.shape[:1]),
        }

    def golden(self) -> RawFile:
        return RawFile("output/golden.bin", self.dtype, (self.shape[2], self.shape[1]))

    def tolerance(self) -> Tolerance:
        return Tolerance(places=2)

    def random_inputs(self, random: np.random.Generator) -> Arrays:
        rows, _, segments = self.shape
        if rows > 0 and not 0 < segments <= 2**31:
            raise UsageError(f"{self.name}: SEGMENTS must be from 1 to 2^31, got {segments}")
        return super().random_inputs(random) | {
            "index": random.integers(0, segments, rows, np.int32)
        }

    def call(self, inputs: Tensors) -> Any:
        return tw.scatter_mean(inputs["src"], inputs["index"], 0, dim_size=self.shape[2])

    def reference(self, inputs: Arrays) -> Reference:
        pairs = _core.scatter_mean_reference(inputs["src"], inputs["index"], self.shape[2])
        return Reference.from_pairs(pairs, self.golden().shape)


class MxMatmul(Graded):
    name, axes = "mx_matmul", "M,N,K"
    planned_for = 'dense, aligned tensors, e4m3 x e2m1 and precision="exact"'

    @classmethod
    def configure(cls, shape: tuple[int, ...] | None, dtype: str | None) -> Any:
        if dtype not in (None, "float32"):
            raise UsageError(f"{cls.name}: here it is e4m3 x e2m1 -> float32, got --dtype {dtype}")
        return super().configure(shape, dtype)

    def plan_arguments(self) -> tuple[Any, ...]:
        return self.shape

    def files(self) -> dict[str, RawFile]:
        m, n, k = self.shape
        mxfp4 = FORMATS["e2m1"]
        scales = 2 * -(-mxfp4.block_count(k) // 2)  # the samples pad them to whole pairs
        return {
            "a": RawFile("input/a_8.bin", "uint8", (m, k), padded_to=32 if m == 1 else 1),
            "b": RawFile("input/b_4.bin", "uint8", (n, mxfp4.data_bytes(k))),
            "a_scale": RawFile("input/a_scale.bin", "uint8", (m, scales)),
            "b_scale": RawFile("input/b_scale.bin", "uint8", (n, scales)),
            "bias": RawFile("input/bias.bin", "float32", (n,), optional=True),
        }

    def golden(self) -> RawFile:
        return RawFile("golden/expected_data.bin", "float32", self.shape[:2])

    def tolerance(self) -> Tolerance:
        return Tolerance(relative=1 / 256 if self.shape[2] < 2048 else 1 / 128)

    def random_inputs(self, random: np.random.Generator) -> Arrays:
        m, n, k = self.shape
        a = tw.mx_quantize(random.standard_normal((m, k), np.float32), "e4m3")
        b = tw.mx_quantize(random.standard_normal((n, k), np.float32), "e2m1")
        spare = ((0, 0), (0, a.scale.shape[1] % 2))
        return {
            "a": a.data,
            "b": b.data,
            "a_scale": np.pad(a.scale, spare, constant_values=127),
            "b_scale": np.pad(b.scale, spare, constant_values=127),
        }

    def _operands(self, inputs: Tensors) -> tuple[tw.MXTensor[Any], tw.MXTensor[Any]]:
        return (
            tw.MXTensor(inputs["a"], inputs["a_scale"], "e4m3"),
            tw.MXTensor(inputs["b"], inputs["b_scale"], "e2m1", k=self.shape[2]),
        )

    def call(self, inputs: Tensors) -> Any:
        return tw.mx_matmul(*self._operands(inputs), bias=inputs.get("bias"))

    def reference(self, inputs: Arrays) -> Reference:
        a, b = self._operands(inputs)
        pairs = _core.mx_matmul_reference(None, a._parts, b._parts, inputs.get("bias"))
        return Reference.from_pairs(pairs, self.golden().shape)


class MxQuantize(Operator):
    name, axes = "mx_quantize", "ROWS,K"


class MxDequantize(Operator):
    name, axes = "mx_dequantize", "ROWS,K"


_SAMPLED: list[type[Operator]] = [
    SoftmaxGradFront,
    SoftmaxGrad,
    NonFiniteCheck,
    MhcPost,
    ScatterMeanDiv,
    ScatterMean,
    MxMatmul,
]
SAMPLED = {op.name: op for op in _SAMPLED}
PLANNED = SAMPLED | {op.name: op for op in (MxQuantize, MxDequantize)}
