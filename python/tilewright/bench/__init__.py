"""The workloads of `tilewright bench`. docs/benchmarks.md gives the method. This is not an API."""

from tilewright.bench import calls, finite, mhc, mx, scatter, softmax

FAMILIES = {
    module.__name__.rpartition(".")[2]: module.WORKLOADS
    for module in (softmax, finite, mhc, scatter, mx, calls)
}
