"""The benchmark's environment on a GPU."""

from typing import Any

from tilewright import _core
from tilewright._adapter import to_torch
from tilewright._types import Array
from tilewright.bench.environment import Ceiling, Environment
from tilewright.bench.timers import Call, GraphTimer, Timer, over


class GpuEnvironment(Environment):
    """PyTorch's current GPU. Large inputs are drawn there: the host would take minutes."""

    sample_step = 127
    is_gpu = True
    times_allocation = False  # a graph allocates only while it is captured

    def __init__(self, compile_peers: bool) -> None:
        super().__init__(compile_peers)
        self._generator = self.torch.Generator("cuda").manual_seed(0)
        self._capture_stream = self.torch.cuda.Stream()  # just one: cuBLAS keeps memory for each

    def copies(self, nbytes: int) -> int:
        return max(2, super().copies(nbytes))  # or a call could find the last one's tail cached

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.torch.empty(shape, dtype=getattr(self.torch, dtype), device="cuda")

    def tensor(self, values: Array, dtype: str | None = None) -> Any:
        return to_torch(values, "cuda").to(getattr(self.torch, dtype or values.dtype.name))

    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.empty(shape, dtype).normal_(generator=self._generator)

    def probabilities(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.normal(shape, dtype).softmax(-1)

    def poisoned(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.empty(shape, dtype).fill_(float("nan"))

    def timer(self, calls: list[Call]) -> Timer:
        return GraphTimer(calls, self.torch, self._capture_stream)

    def ceilings(self, ceiling: Ceiling) -> list[list[Call]]:
        """Always a read: a copy in a graph is slower than the operators, and so no ceiling."""
        _, nbytes = ceiling
        sets = [(self.normal((nbytes // 16 * 4,), "float32"),) for _ in range(self.copies(nbytes))]
        return [over(read, sets) for read in (_core.plain_read, self.torch.sum)]
