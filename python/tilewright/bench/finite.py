from functools import partial
from typing import Any

import tilewright as tw
from tilewright._adapter import NUMPY_DTYPES
from tilewright.bench.environment import Environment
from tilewright.bench.timers import over
from tilewright.bench.timing import Contest, Workload

_LAYER = [768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768]
GPT2_SIZES = [50257 * 768, 1024 * 768, *_LAYER * 12, 768, 768]


def _prepare(sizes: list[int], dtype: str, env: Environment) -> Contest:
    nbytes = sum(sizes) * NUMPY_DTYPES[dtype].itemsize
    sets = [([env.normal((size,), dtype) for size in sizes],) for _ in range(env.copies(nbytes))]

    def is_correct(flag: Any) -> bool:
        (tensors,) = sets[0]
        tensors[-1][-1] = float("inf")
        return float(flag[0]) == 0 and float(tw.non_finite_check(tensors)[0]) == 1

    contest = Contest(over(tw.non_finite_check, sets), is_correct, ceiling=("read", nbytes))
    if env.torch:
        check = env.torch._amp_foreach_non_finite_check_and_unscale_
        found, one = (env.empty((1,), "float32").fill_(value) for value in (0, 1))
        contest.peers = {"AMP's kernel": over(lambda tensors: check(tensors, found, one), sets)}
    return contest


def _workload(name: str, sizes: list[int], dtype: str) -> Workload:
    return Workload(f"non_finite_check {name} {dtype}", partial(_prepare, sizes, dtype))


GPU_WORKLOADS = [_workload("GPT-2", GPT2_SIZES, dtype) for dtype in ("float32", "float16")]
WORKLOADS = [*GPU_WORKLOADS, _workload("5000x1000", [1000] * 5000, "float32")]
