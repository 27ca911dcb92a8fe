"""Benchmark workloads for the gradient of softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilewright as tw
from tilewright import _core
from tilewright._adapter import NUMPY_DTYPES
from tilewright.bench.checking import matches
from tilewright.bench.environment import Environment
from tilewright.bench.timers import over
from tilewright.bench.timing import Contest, Workload

_SLACK = 1e-5


def _inputs(env: Environment, shape: tuple[int, int], dtype: str) -> tuple[list[Any], int]:
    size = shape[0] * shape[1] * NUMPY_DTYPES[dtype].itemsize
    count = env.copies(2 * size)
    return [(env.normal(shape, dtype), env.probabilities(shape, dtype)) for _ in range(count)], size


def _front(shape: tuple[int, int], dtype: str, env: Environment) -> Contest:
    sets, size = _inputs(env, shape, dtype)
    outs = [env.poisoned(shape[:1], "float32") for _ in sets]

    def is_correct(result: Any) -> bool:
        out, dy, y = env.some_rows(result, *sets[0])
        return matches(out, _core.softmax_grad_front_reference(dy, y), _SLACK)

    def in_torch(dy: Any, y: Any) -> Any:
        return (dy.float() * y.float()).sum(-1)

    contest = Contest.of(tw.softmax_grad_front, sets, outs, is_correct, ("read", 2 * size))
    if env.torch:
        peers = {"eager": in_torch, **env.compiled(in_torch)}
        contest.peers = {name: over(peer, sets) for name, peer in peers.items()}
    return contest


def _gradient(shape: tuple[int, int], dtype: str, env: Environment) -> Contest:
    sets, size = _inputs(env, shape, dtype)
    outs = [env.poisoned(shape, dtype) for _ in sets]

    def is_correct(result: Any) -> bool:
        out, dy, y = env.some_rows(result, *sets[0])
        return matches(out, _core.softmax_grad_reference(dy, y))

    def by_aten(dy: Any, y: Any) -> Any:
        return env.torch._softmax_backward_data(dy, y, -1, y.dtype)

    contest = Contest.of(tw.softmax_grad, sets, outs, is_correct, ("copy", 3 * size))
    if env.torch:
        peers = {"ATen": by_aten, **env.compiled(by_aten)}
        contest.peers = {name: over(peer, sets) for name, peer in peers.items()}
    return contest


def _workloads(
    name: str, prepare: Callable[..., Contest], cases: list[tuple[tuple[int, int], str]]
) -> list[Workload]:
    return [
        Workload(f"{name} {shape[0]}x{shape[1]} {dtype}", partial(prepare, shape, dtype))
        for shape, dtype in cases
    ]


_LARGE = [((4096, 4096), "bfloat16"), ((262144, 64), "float32"), ((128, 131072), "bfloat16")]
WORKLOADS = [
    *_workloads("softmax_grad_front", _front, [((960, 960), "float32"), *_LARGE]),
    *_workloads("softmax_grad", _gradient, _LARGE),
]

_GPU = [
    ((32768, 4096), "bfloat16"),
    ((2097152, 64), "float32"),
    ((1024, 131072), "bfloat16"),
    ((4096, 50257), "bfloat16"),  # GPT-2's vocabulary, whose rows start at every alignment
]
GPU_WORKLOADS = [
    *_workloads("softmax_grad_front", _front, _GPU),
    *_workloads("softmax_grad", _gradient, _GPU),
]
