from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._compare import Tolerance
from tilewright._types import Array
from tilewright.bench.environment import Environment, copies, installed, to_numpy
from tilewright.bench.timing import Contest, Workload, matches, over

_ROWS, _SEGMENTS = 500_000, 12_500
_TOLERANCE = Tolerance(places=2)
_ORDERS: dict[str, Callable[[Array], Array]] = {
    "random": lambda uniform: uniform,
    "sorted": np.sort,
    "skewed": lambda uniform: uniform**8,
}


def _by_scatter_reduce(src: Any, index: Any) -> Any:
    out = src.new_zeros(_SEGMENTS, src.shape[1])
    return out.scatter_reduce_(0, index[:, None].expand_as(src), src, "mean", include_self=False)


def _by_index_add(src: Any, index: Any) -> Any:
    total = src.new_zeros(_SEGMENTS, src.shape[1]).index_add_(0, index, src)
    count = src.new_zeros(_SEGMENTS).index_add_(0, index, src.new_ones(len(src)))
    return total / count.clamp(min=1)[:, None]


def _mean(width: int, order: str, env: Environment) -> Contest:
    def index() -> Any:
        return env.tensor((_ORDERS[order](env.random.random(_ROWS)) * _SEGMENTS).astype(np.int64))

    input_bytes = _ROWS * (width * 4 + 8)
    sets = [(env.normal((_ROWS, width), "float32"), index()) for _ in range(copies(input_bytes))]
    ours = over(
        partial(tw.scatter_mean, dim=0, dim_size=_SEGMENTS), sets
    )  # `out` would join the sum

    def is_correct() -> bool:
        src, indices = map(to_numpy, sets[0])
        want = _core.scatter_mean_reference(src[:, ::21], indices, _SEGMENTS)
        return matches(to_numpy(ours[0]())[:, ::21], want, _TOLERANCE)

    contest = Contest(ours, is_correct, ceiling=("read", input_bytes + _SEGMENTS * width * 4))
    if env.torch:
        contest.peers["scatter_reduce"] = over(_by_scatter_reduce, sets)
        contest.peers["index_add"] = over(_by_index_add, sets)
        if torch_scatter := installed("torch_scatter"):
            peer = partial(torch_scatter.scatter_mean, dim=0, dim_size=_SEGMENTS)
            contest.peers["torch_scatter"] = over(peer, sets)
    return contest


def _div(env: Environment) -> Contest:
    shape, size = (_ROWS, 64), _ROWS * 64 * 4
    sets = [
        (env.normal(shape, "float32"), env.tensor(env.random.integers(0, 80, _ROWS), "float32"))
        for _ in range(copies(size))
    ]
    outs = [env.poisoned(shape, "float32") for _ in sets]

    def is_correct() -> bool:
        out, src, count = (to_numpy(tensor)[::31] for tensor in (outs[0], *sets[0]))
        return matches(out, _core.scatter_mean_div_reference(src, count), _TOLERANCE)

    contest = Contest.of(
        tw.scatter_mean_div, sets, outs, is_correct, ("copy", 2 * size + 4 * _ROWS)
    )
    if env.torch:
        contest.peers["eager"] = over(lambda src, count: src / count.clamp(min=1)[:, None], sets)
    return contest


WORKLOADS = [
    *(
        Workload(f"scatter_mean {_ROWS}x{width} {order}", partial(_mean, width, order))
        for width, order in [(64, "random"), (64, "skewed"), (64, "sorted"), (4, "random")]
    ),
    Workload(f"scatter_mean_div {_ROWS}x64", _div),
]
