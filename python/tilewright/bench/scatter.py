"""Benchmark workloads for the scatter operators, with their PyTorch peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import to_numpy
from tilewright._scatter_calls import by_index
from tilewright._types import Array
from tilewright.bench.checking import matches
from tilewright.bench.environment import Ceiling, Environment
from tilewright.bench.peers import torch_scatter
from tilewright.bench.timers import over
from tilewright.bench.timing import Contest, Workload

_ROWS_A_SEGMENT = 40
_SLACK = 2.0**-21  # Atomic additions come in any order.
_ORDERS: dict[str, Callable[[Array], Array]] = {
    "random": lambda uniform: uniform,
    "sorted": np.sort,
    "skewed": lambda uniform: uniform**8,
}


def _by_scatter_reduce(src: Any, index: Any, dim_size: int, reduce: str = "mean") -> Any:
    out = src.new_zeros(dim_size, src.shape[1])
    return out.scatter_reduce_(0, index[:, None].expand_as(src), src, reduce, include_self=False)


def _by_index_add(src: Any, index: Any, dim_size: int) -> Any:
    total = src.new_zeros(dim_size, src.shape[1]).index_add_(0, index, src)
    count = src.new_zeros(dim_size).index_add_(0, index, src.new_ones(len(src)))
    return total / count.clamp(min=1)[:, None]


def _by_division(src: Any, count: Any) -> Any:
    return src / count.clamp(min=1)[:, None]


def _inputs(rows: int, width: int, order: str, env: Environment) -> tuple[list[Any], int]:
    """Sets of src and index, and the bytes of one with its result."""
    segments = rows // _ROWS_A_SEGMENT

    def index() -> Any:
        return env.tensor((_ORDERS[order](env.random.random(rows)) * segments).astype(np.int64))

    input_bytes = rows * (width * 4 + 8)
    sets = [(env.normal((rows, width), "float32"), index()) for _ in range(env.copies(input_bytes))]
    return sets, input_bytes + segments * width * 4


def _planned(sets: list[Any], segments: int) -> list[Any]:
    return [(src, tw.ScatterPlan(index, segments)) for src, index in sets]


def _max(rows: int, width: int, order: str, env: Environment) -> Contest:
    segments, (sets, nbytes) = rows // _ROWS_A_SEGMENT, _inputs(rows, width, order, env)

    def is_correct(result: Any) -> bool:
        column, index = to_numpy(sets[0][0][:, -1]), to_numpy(sets[0][1])
        want = np.full(segments, -np.inf, np.float32)
        np.maximum.at(want, index, column)
        return np.array_equal(to_numpy(result[:, -1]), np.nan_to_num(want, neginf=0))

    ours = over(lambda src, plan: tw.scatter_max(src, plan, 0)[0], _planned(sets, segments))
    contest = Contest(ours, is_correct, ceiling=("read", nbytes))
    if env.torch:
        peer = partial(_by_scatter_reduce, dim_size=segments, reduce="amax")
        contest.peers["scatter_reduce"] = over(peer, sets)
        contest.peers |= torch_scatter("scatter_max", sets, segments)
    return contest


def _mean_and_backward(rows: int, width: int, order: str, env: Environment) -> Contest:
    segments, (sets, nbytes) = rows // _ROWS_A_SEGMENT, _inputs(rows, width, order, env)
    grad = env.normal((segments, width), "float32")
    ceiling: Ceiling = "copy", 2 * nbytes

    def both(mean: Callable[..., Any], src: Any, index: Any) -> Any:
        leaf = src.detach().requires_grad_()
        return env.torch.autograd.grad(mean(leaf, index, dim_size=segments), leaf, grad)[0]

    def without_autograd(src: Any, plan: Any) -> Any:
        tw.scatter_mean(src, plan, 0)
        groups = *by_index(plan, 0, None)[:4], rows
        return _core.scatter_expand("bench", "mean", grad, groups, None, None, None, None, True)

    def is_correct(result: Any) -> bool:
        index = to_numpy(sets[0][1])
        want = to_numpy(grad[:, -1])[index] / np.bincount(index)[index]
        return np.allclose(to_numpy(result[:, -1]), want, rtol=1e-6, atol=0)

    if not env.torch:
        return Contest(
            over(without_autograd, _planned(sets, segments)), is_correct, ceiling=ceiling
        )
    ours = partial(both, partial(tw.scatter_mean, dim=0))
    peers = {"scatter_reduce": _by_scatter_reduce, "index_add": _by_index_add}
    return Contest(
        over(ours, _planned(sets, segments)),
        is_correct,
        ceiling=ceiling,
        peers={name: over(partial(both, peer), sets) for name, peer in peers.items()},
    )


def _mean(
    rows: int,
    width: int,
    order: str,
    env: Environment,
    deterministic: bool = True,
    plan: bool = False,
) -> Contest:
    segments, (sets, nbytes) = rows // _ROWS_A_SEGMENT, _inputs(rows, width, order, env)
    # Without `out`, which would join the sum.
    ours = partial(tw.scatter_mean, dim=0, dim_size=segments, deterministic=deterministic)

    def is_correct(result: Any) -> bool:
        src, indices = sets[0]
        want = _core.scatter_mean_reference(to_numpy(src[:, ::21]), to_numpy(indices), segments)
        return matches(result[:, ::21], want, _SLACK)

    contest = Contest(
        over(ours, _planned(sets, segments) if plan else sets), is_correct, ceiling=("read", nbytes)
    )
    if env.torch:
        peers = {"scatter_reduce": _by_scatter_reduce, "index_add": _by_index_add}
        for name, peer in peers.items():
            contest.peers[name] = over(partial(peer, dim_size=segments), sets)
        contest.peers |= torch_scatter("scatter_mean", sets, segments)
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
        return matches(out, _core.scatter_mean_div_reference(src, count))

    contest = Contest.of(tw.scatter_mean_div, sets, outs, is_correct, ("copy", 2 * size + 4 * rows))
    if env.torch:
        peers = {"eager": _by_division, **env.compiled(_by_division)}
        contest.peers = {name: over(peer, sets) for name, peer in peers.items()}
    return contest


def _workloads(
    name: str, prepare: Callable[..., Contest], rows: int, cases: list[Any]
) -> list[Workload]:
    return [
        Workload(name.format(f"{rows}x{width} {order}"), partial(prepare, rows, width, order))
        for width, order in cases
    ]


_CASES = [(64, "random"), (64, "skewed"), (64, "sorted"), (4, "random")]


def _on_any_device(rows: int) -> list[Workload]:
    return [
        *_workloads("scatter_mean {}", _mean, rows, _CASES),
        Workload(f"scatter_mean_div {rows}x64", partial(_div, rows)),
        *_workloads("scatter_max {}, planned", _max, rows, _CASES),
        *_workloads("scatter_mean and backward {}, planned", _mean_and_backward, rows, _CASES),
    ]


WORKLOADS = _on_any_device(500_000)
GPU_WORKLOADS = [
    *_on_any_device(4_000_000),
    *_workloads("scatter_mean {}, planned", partial(_mean, plan=True), 4_000_000, _CASES[:3]),
    *_workloads(
        "scatter_mean {} deterministic=False",
        partial(_mean, deterministic=False),
        4_000_000,
        _CASES[3:],
    ),
]
