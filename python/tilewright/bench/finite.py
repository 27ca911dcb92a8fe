"""Benchmark workloads for the NaN and Inf check, the gradient report and unscaling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import NUMPY_DTYPES, to_numpy
from tilewright.bench.environment import Environment
from tilewright.bench.timers import over
from tilewright.bench.timing import Contest, Workload

_LAYER = [768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768]
GPT2_SIZES = [50257 * 768, 1024 * 768, *_LAYER * 12, 768, 768]


def _inputs(env: Environment, sizes: list[int], dtype: str) -> tuple[list[Any], int]:
    nbytes = sum(sizes) * NUMPY_DTYPES[dtype].itemsize
    count = env.copies(nbytes)
    return [(tuple(env.normal((size,), dtype) for size in sizes),) for _ in range(count)], nbytes


def _amp_kernel(env: Environment, inv_scale: float) -> Callable[[Any], Any]:
    found, factor = (env.empty((1,), "float32").fill_(value) for value in (0, inv_scale))
    return lambda tensors: env.torch._amp_foreach_non_finite_check_and_unscale_(
        tensors, found, factor
    )


def _check(sizes: list[int], dtype: str, env: Environment) -> Contest:
    sets, nbytes = _inputs(env, sizes, dtype)

    def is_correct(flag: Any) -> bool:
        (tensors,) = sets[0]
        tensors[-1][-1] = math.inf
        return float(flag[0]) == 0 and float(tw.non_finite_check(tensors)[0]) == 1

    contest = Contest(over(tw.non_finite_check, sets), is_correct, ceiling=("read", nbytes))
    if env.torch:
        contest.peers = {"AMP's kernel": over(_amp_kernel(env, 1), sets)}
    return contest


def _report(sizes: list[int], dtype: str, env: Environment) -> Contest:
    sets, nbytes = _inputs(env, sizes, dtype)

    def is_correct(report: Any) -> bool:
        want = math.hypot(*(_core.gradient_norm_reference((to_numpy(t),)) for t in sets[0][0]))
        clean = not (report.nan_count.any() or report.inf_count.any())
        return clean and math.isclose(float(report.norm), want, rel_tol=1e-6)

    contest = Contest(over(tw.gradient_report, sets), is_correct, ceiling=("read", nbytes))
    if env.torch:
        contest.peers = {"get_total_norm": over(env.torch.nn.utils.get_total_norm, sets)}
    return contest


def _unscale(sizes: list[int], dtype: str, env: Environment) -> Contest:
    sets, nbytes = _inputs(env, sizes, dtype)
    # Unlike any real factor, -1 leaves the values usable however often it is timed.
    inv_scale = env.tensor(np.array(-1, np.float32))

    def unscale(tensors: Any) -> Any:
        return _core.check_and_unscale(tensors, inv_scale)

    def is_correct(counts: Any) -> bool:
        (tensors,) = sets[0]
        tensors[-1][-1] = math.inf
        want = [-rows for rows in env.some_rows(*tensors)]
        found = unscale(tensors)[1].tolist() == [0] * (len(sizes) - 1) + [1]
        scaled = all(map(np.array_equal, env.some_rows(*tensors), want))
        return found and scaled and not any(count.any() for count in counts)

    contest = Contest(over(unscale, sets), is_correct, ceiling=("copy", 2 * nbytes))
    if env.torch:
        contest.peers = {"AMP's kernel": over(_amp_kernel(env, -1), sets)}
    return contest


GPU_WORKLOADS = [
    Workload(f"{name} GPT-2 {dtype}", partial(prepare, GPT2_SIZES, dtype))
    for name, prepare in [
        ("gradient_report", _report),
        ("check_and_unscale", _unscale),
        ("non_finite_check", _check),
    ]
    for dtype in ("float32", "float16")
]
WORKLOADS = [
    *GPU_WORKLOADS,
    Workload("non_finite_check 5000x1000 float32", partial(_check, [1000] * 5000, "float32")),
]
