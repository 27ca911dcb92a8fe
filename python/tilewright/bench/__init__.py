"""The workloads of `tilewright bench`. docs/benchmarks.md gives the method. This is not an API."""

from types import ModuleType

from tilewright.bench import calls, experts, finite, graph, mhc, mx, pyg, scatter, softmax


def _family(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[2]


_OPERATORS = (softmax, finite, mhc, scatter, graph, mx, experts)
FAMILIES = {_family(module): module.WORKLOADS for module in (*_OPERATORS, pyg, calls)}
GPU_FAMILIES = {_family(module): module.GPU_WORKLOADS for module in _OPERATORS}
