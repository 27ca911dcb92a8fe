"""Where a benchmark's tensors, peers, ceilings and timers come from."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from tilewright import _core
from tilewright._adapter import NUMPY_DTYPES, to_numpy
from tilewright._types import Array
from tilewright.bench.timers import Call, Timer, WallTimer, over

# Inputs are rotated until they add up to this, several times a usual last-level cache.
COLD_BYTES = 200_000_000

# The plain job to compare with, and the fewest bytes, read and written together.
Ceiling = tuple[Literal["read", "copy"], int]

Inputs = TypeVar("Inputs")


def installed(module: str) -> Any:
    return importlib.import_module(module) if importlib.util.find_spec(module) else None


class Environment:
    """The CPU. Hands out PyTorch tensors if PyTorch is installed, so that all contenders read the
    same memory, and NumPy arrays otherwise."""

    sample_step = 31
    is_gpu = False
    times_allocation = True

    def __init__(self, compile_peers: bool) -> None:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for PyTorch's results
        self.torch = installed("torch")
        self.torch_version = self.torch.__version__ if self.torch else None
        self.random = np.random.default_rng(0)
        self.compile_peers = compile_peers
        self._shared: dict[tuple[Any, ...], Any] = {}

    def shared(self, make: Callable[..., Inputs], *settings: Any) -> Inputs:
        """`make(*settings, self)`, which is kept for as long as workloads ask for just that."""
        key = (make, *settings)
        if key not in self._shared:
            self._shared.clear()  # first, so that the two are never in memory together
            self._shared[key] = make(*settings, self)
        inputs: Inputs = self._shared[key]
        return inputs

    def copies(self, nbytes: int) -> int:
        """How many sets of inputs of this size keep each other out of the caches."""
        return COLD_BYTES // nbytes + 1

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        if self.torch:
            return self.torch.empty(shape, dtype=getattr(self.torch, dtype))
        return np.empty(shape, NUMPY_DTYPES[dtype])

    def tensor(self, values: Array, dtype: str | None = None) -> Any:
        tensor = self.empty(values.shape, dtype or values.dtype.name)
        to_numpy(tensor)[...] = values
        return tensor

    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.tensor(self.random.standard_normal(shape, np.float32), dtype)

    def probabilities(self, shape: tuple[int, ...], dtype: str) -> Any:
        """A softmax along the last axis."""
        y = np.exp(self.random.standard_normal(shape, np.float32))
        return self.tensor(y / y.sum(-1, keepdims=True), dtype)

    def poisoned(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.tensor(np.broadcast_to(np.float32("nan"), shape), dtype)

    def some_rows(self, *tensors: Any) -> list[Array]:
        """Few enough for the float64 reference, on the host."""
        return [to_numpy(tensor[:: self.sample_step]) for tensor in tensors]

    def compiled(self, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        if not self.compile_peers:
            return {}
        self.torch.compiler.reset()
        return {"torch.compile": self.torch.compile(function, dynamic=False)}

    def timer(self, calls: list[Call]) -> Timer:
        return WallTimer(calls)

    def ceilings(self, ceiling: Ceiling) -> list[list[Call]]:
        """The contenders for the plain job."""
        (job, nbytes), (source, target) = ceiling, self._memory
        length = nbytes // (4 if job == "read" else 8) // 16 * 16
        if job == "read" and length > len(source):
            source = self.tensor(np.resize(to_numpy(source), length))
        available = len(source if job == "read" else target)
        parts = [slice(at, at + length) for at in range(0, available - length + 1, length)]
        if job == "read":
            reads = [_core.plain_read, *([self.torch.sum] if self.torch else [])]
            return [over(read, [(source[part],) for part in parts]) for read in reads]
        copies = [_core.plain_copy, *([lambda a, b: b.copy_(a)] if self.torch else [])]
        return [over(copy, [(source[part], target[part]) for part in parts]) for copy in copies]

    @cached_property
    def _memory(self) -> tuple[Any, Any]:
        """Two float32 buffers for the ceilings, larger than nearly every workload."""
        return self.normal((2**27,), "float32"), self.poisoned((2**27,), "float32")
