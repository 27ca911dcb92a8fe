"""Where a benchmark's tensors and peers come from."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tilewright._adapter import NUMPY_DTYPES, dtype_name
from tilewright._types import Array

# Inputs are rotated until they add up to this, several times a usual last-level cache.
COLD_BYTES = 200_000_000


def copies(nbytes: int) -> int:
    return COLD_BYTES // nbytes + 1


def installed(module: str) -> Any:
    return importlib.import_module(module) if importlib.util.find_spec(module) else None


def to_numpy(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor
    integers = getattr(installed("torch"), f"int{8 * tensor.itemsize}")
    array: Array = tensor.view(integers).numpy()
    return array.view(NUMPY_DTYPES[dtype_name(tensor.dtype)])


class Environment:
    """Hands out PyTorch tensors if PyTorch is installed, so that all contenders read the same
    memory, and NumPy arrays otherwise."""

    def __init__(self, compile_peers: bool) -> None:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for PyTorch's results
        self.torch = installed("torch")
        self.torch_version = self.torch.__version__ if self.torch else None
        self.random = np.random.default_rng(0)
        self._compile_peers = compile_peers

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

    def poisoned(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.tensor(np.broadcast_to(np.float32("nan"), shape), dtype)

    def compiled(self, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        if not self._compile_peers:
            return {}
        self.torch.compiler.reset()
        return {"torch.compile": self.torch.compile(function, dynamic=False)}

    @cached_property
    def memory(self) -> tuple[Any, Any]:
        """Two float32 buffers for the ceilings, larger than any workload."""
        return self.normal((2**27,), "float32"), self.poisoned((2**26,), "float32")
