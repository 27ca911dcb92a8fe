"""What one call from Python costs, on tensors too small to matter."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._adapter import to_numpy
from tilewright.bench.checking import Reference, is_close
from tilewright.bench.environment import Environment
from tilewright.bench.timing import Contest, Workload


def _prepare(name: str, env: Environment) -> Contest:
    x = env.tensor(env.random.integers(-2, 3, (4, 32)), "float32")  # exact in every format
    values = to_numpy(x)
    ones, index = env.tensor(np.ones(4, np.float32)), env.tensor(np.arange(4))
    sums = (values * values).sum(-1)
    cases: dict[str, tuple[Callable[[], Any], Any]] = {
        "softmax_grad_front": (partial(tw.softmax_grad_front, x, x), sums),
        "softmax_grad": (partial(tw.softmax_grad, x, x), values * (values - sums[:, None])),
        "non_finite_check": (partial(tw.non_finite_check, [x]), np.zeros(1)),
        "mhc_post": (
            partial(tw.mhc_post, x, env.tensor(np.eye(4), "float32"), x[0], ones),
            values + values[0],
        ),
        "scatter_mean_div": (partial(tw.scatter_mean_div, x, ones), values),
        "scatter_mean": (partial(tw.scatter_mean, x, index, 0, None, 4), values),
        "mx_matmul": (partial(tw.mx_matmul, x, tw.mx_quantize(x, "e2m1")), values @ values.T),
    }
    call, want = cases[name]
    return Contest([call], lambda got: is_close(to_numpy(got), Reference(want, abs(want))))


WORKLOADS = [
    Workload(f"one tiny call of {name}", partial(_prepare, name))
    for name in (
        "softmax_grad_front",
        "softmax_grad",
        "non_finite_check",
        "mhc_post",
        "scatter_mean_div",
        "scatter_mean",
        "mx_matmul",
    )
]
