from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import NUMPY_DTYPES
from tilewright._compare import Tolerance
from tilewright.bench.environment import Environment, copies, to_numpy
from tilewright.bench.timing import Contest, Workload, matches, over

_TOLERANCE = Tolerance(relative=1e-5)


def _inputs(env: Environment, shape: tuple[int, int], dtype: str) -> tuple[list[Any], int]:
    def softmax() -> Any:
        y = np.exp(env.random.standard_normal(shape, np.float32))
        return env.tensor(y / y.sum(-1, keepdims=True), dtype)

    size = shape[0] * shape[1] * NUMPY_DTYPES[dtype].itemsize
    return [(env.normal(shape, dtype), softmax()) for _ in range(copies(2 * size))], size


def _some_rows(*tensors: Any) -> list[Any]:
    return [to_numpy(tensor)[::31] for tensor in tensors]


def _front(shape: tuple[int, int], dtype: str, env: Environment) -> Contest:
    sets, size = _inputs(env, shape, dtype)
    outs = [env.poisoned(shape[:1], "float32") for _ in sets]

    def is_correct() -> bool:
        out, dy, y = _some_rows(outs[0], *sets[0])
        return matches(out, _core.softmax_grad_front_reference(dy, y), _TOLERANCE)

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

    def is_correct() -> bool:
        out, dy, y = _some_rows(outs[0], *sets[0])
        return matches(out, _core.softmax_grad_reference(dy, y), Tolerance())

    contest = Contest.of(tw.softmax_grad, sets, outs, is_correct, ("copy", 3 * size))
    if env.torch:
        backward = env.torch._softmax_backward_data
        contest.peers = {"ATen": over(lambda dy, y: backward(dy, y, -1, y.dtype), sets)}
    return contest


_LARGE = [((4096, 4096), "bfloat16"), ((262144, 64), "float32"), ((128, 131072), "bfloat16")]
WORKLOADS = [
    Workload(f"{name} {shape[0]}x{shape[1]} {dtype}", partial(prepare, shape, dtype))
    for name, prepare, cases in [
        ("softmax_grad_front", _front, [((960, 960), "float32"), *_LARGE]),
        ("softmax_grad", _gradient, _LARGE),
    ]
    for shape, dtype in cases
]
