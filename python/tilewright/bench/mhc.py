from functools import partial
from typing import Any

import tilewright as tw
from tilewright import _core
from tilewright._compare import Tolerance
from tilewright.bench.environment import Environment
from tilewright.bench.timers import over
from tilewright.bench.timing import Contest, Workload, matches


def _by_matmul(x: Any, h_res: Any, h_out: Any, h_post: Any) -> Any:
    return (h_res.mT @ x.float() + h_post[..., None] * h_out[:, None]).to(x.dtype)


def _by_broadcast(x: Any, h_res: Any, h_out: Any, h_post: Any) -> Any:
    mixed = (h_res[..., None] * x[:, :, None]).sum(1)
    return (mixed + h_post[..., None] * h_out[:, None]).to(x.dtype)


def _prepare(tokens: int, n: int, width: int, env: Environment) -> Contest:
    sets = [
        (
            env.normal((tokens, n, width), "bfloat16"),
            env.normal((tokens, n, n), "float32"),
            env.normal((tokens, width), "bfloat16"),
            env.normal((tokens, n), "float32"),
        )
        for _ in range(env.copies(tokens * (n + 1) * width * 2))
    ]
    outs = [env.poisoned((tokens, n, width), "bfloat16") for _ in sets]

    def is_correct(result: Any) -> bool:
        out, *inputs = env.some_rows(result, *sets[0])
        return matches(out, _core.mhc_post_reference(*inputs), Tolerance())

    nbytes = tokens * (2 * n + 1) * width * 2
    contest = Contest.of(tw.mhc_post, sets, outs, is_correct, ("copy", nbytes))
    if env.torch:
        peers = {"eager": _by_matmul, **env.compiled(_by_broadcast)}
        contest.peers = {name: over(peer, sets) for name, peer in peers.items()}
    return contest


def _workload(tokens: int, width: int) -> Workload:
    name = f"mhc_post T={tokens} n=4 D={width} bfloat16"
    return Workload(name, partial(_prepare, tokens, 4, width))


WORKLOADS = [_workload(1024, 4096), _workload(512, 7168)]
GPU_WORKLOADS = [_workload(8192, 4096), _workload(4096, 7168)]
