"""Prints the time and peak memory of an epoch of PyG's models: stock, and after `accelerate`.

Give names, such as GAT, to run only those models. It needs Linux. docs/pyg.md has the method.
"""

import ctypes
import multiprocessing
import os
import re
import statistics
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tilewright.bench.pyg import OURS, Training, are_close, import_pyg

ROUNDS = 3
TRAININGS = [
    *map(Training, ("GraphSAGE", "GCN", "GIN", "GAT")),
    Training("PNA", nodes=10_000, edges=200_000),
]


def _megabytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def _peak_here(training: Training, route: str) -> float:
    m_mmap_threshold = -3  # With this setting, a freed tensor leaves the resident set at once.
    ctypes.CDLL(None).mallopt(m_mmap_threshold, 128 << 10)
    Training(training.model, nodes=100, edges=1000).epoch(route)()  # It loads the libraries' code.
    before = _megabytes("VmRSS")
    epoch = training.epoch(route)
    Path("/proc/self/clear_refs").write_text("5")  # It forgets the peak of making the graph.
    epoch()
    epoch()
    return _megabytes("VmHWM") - before


def peak(training: Training, route: str) -> float:
    """In a process of its own, so that nothing is left over from another route."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_peak_here, training, route).result()


def report(training: Training, peaks: dict[str, float]) -> bool:
    epochs = {route: training.epoch(route) for route in peaks}
    ours, *stock = (epoch() for epoch in epochs.values())
    is_right = all(are_close(ours, gradients) for gradients in stock)
    turns = [[timeit.timeit(epoch, number=1) for epoch in epochs.values()] for _ in range(ROUNDS)]
    seconds = dict(zip(epochs, map(statistics.median, zip(*turns, strict=True)), strict=True))
    print(training, "" if is_right else "WRONG RESULT")
    for route in epochs:
        label = route if route == OURS else f"PyG, {route}"
        speedup = "" if route == OURS else f"  (we are {seconds[route] / seconds[OURS]:.2f}x)"
        print(f"  {label:16}{seconds[route]:7.3f} s {peaks[route]:6.0f} MB{speedup}", flush=True)
    return is_right


def main(names: list[str]) -> bool:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages, as in `tilewright bench`.
    import_pyg()
    chosen = [training for training in TRAININGS if training.model in names or not names]
    if not chosen:
        sys.exit(f"the models are {', '.join(training.model for training in TRAININGS)}")
    # Memory comes first, because a process cannot fork safely once OpenMP has started threads.
    peaks = [{route: peak(one, route) for route in (OURS, *one.stock_routes)} for one in chosen]
    return sum(map(report, chosen, peaks)) == len(chosen)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
