from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import to_numpy
from tilewright._compare import Tolerance
from tilewright._types import Array
from tilewright.bench.environment import Environment, installed
from tilewright.bench.timers import over
from tilewright.bench.timing import Contest, Workload, matches

_ROWS_A_SEGMENT = 40
_TOLERANCE = Tolerance(places=2)
_ORDERS: dict[str, Callable[[Array], Array]] = {
    "random": lambda uniform: uniform,
    "sorted": np.sort,
    "skewed": lambda uniform: uniform**8,
}


def _by_scatter_reduce(src: Any, index: Any, dim_size: int) -> Any:
    out = src.new_zeros(dim_size, src.shape[1])
    return out.scatter_reduce_(0, index[:, None].expand_as(src), src, "mean", include_self=False)


def _by_index_add(src: Any, index: Any, dim_size: int) -> Any:
    total = src.new_zeros(dim_size, src.shape[1]).index_add_(0, index, src)
    count = src.new_zeros(dim_size).index_add_(0, index, src.new_ones(len(src)))
    return total / count.clamp(min=1)[:, None]


def _mean(rows: int, width: int, order: str, deterministic: bool, env: Environment) -> Contest:
    segments = rows // _ROWS_A_SEGMENT

    def index() -> Any:
        return env.tensor((_ORDERS[order](env.random.random(rows)) * segments).astype(np.int64))

    input_bytes = rows * (width * 4 + 8)
    sets = [(env.normal((rows, width), "float32"), index()) for _ in range(env.copies(input_bytes))]
    # Without `out`, which would join the sum.
    ours = partial(tw.scatter_mean, dim=0, dim_size=segments, deterministic=deterministic)

    def is_correct(result: Any) -> bool:
        src, indices = sets[0]
        want = _core.scatter_mean_reference(to_numpy(src[:, ::21]), to_numpy(indices), segments)
        return matches(result[:, ::21], want, _TOLERANCE)

    nbytes = input_bytes + segments * width * 4
    contest = Contest(over(ours, sets), is_correct, ceiling=("read", nbytes))
    if env.torch:
        peers = {"scatter_reduce": _by_scatter_reduce, "index_add": _by_index_add}
        if torch_scatter := installed("torch_scatter"):
            peers["torch_scatter"] = partial(torch_scatter.scatter_mean, dim=0)
        for name, peer in peers.items():
            contest.peers[name] = over(partial(peer, dim_size=segments), sets)
    return contest


def _div(rows: int, env: Environment) -> Contest:
    shape, size = (rows, 64), rows * 64 * 4
    sets = [
        (env.normal(shape, "float32"), env.tensor(env.random.integers(0, 80, rows), "float32"))
        for _ in range(env.copies(size))
    ]
    outs = [env.poisoned(shape, "float32") for _ in sets]

    def is_correct(result: Any) -> bool:
        out, src, count = env.some_rows(result, *sets[0])
        return matches(out, _core.scatter_mean_div_reference(src, count), _TOLERANCE)

    contest = Contest.of(tw.scatter_mean_div, sets, outs, is_correct, ("copy", 2 * size + 4 * rows))
    if env.torch:
        contest.peers["eager"] = over(lambda src, count: src / count.clamp(min=1)[:, None], sets)
    return contest


def _mean_workload(rows: int, width: int, order: str, deterministic: bool = True) -> Workload:
    name = f"scatter_mean {rows}x{width} {order}" + (
        "" if deterministic else " deterministic=False"
    )
    return Workload(name, partial(_mean, rows, width, order, deterministic))


def _div_workload(rows: int) -> Workload:
    return Workload(f"scatter_mean_div {rows}x64", partial(_div, rows))


_MEANS = [(64, "random"), (64, "skewed"), (64, "sorted"), (4, "random")]
WORKLOADS = [*(_mean_workload(500_000, *case) for case in _MEANS), _div_workload(500_000)]
GPU_WORKLOADS = [
    *(_mean_workload(4_000_000, *case) for case in _MEANS),
    _mean_workload(4_000_000, 4, "random", deterministic=False),
    _div_workload(4_000_000),
]
