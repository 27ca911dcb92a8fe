from functools import partial
from typing import Any

import tilewright as tw
from tilewright import _core
from tilewright._adapter import dtype_name
from tilewright._compare import Tolerance
from tilewright.bench.environment import Environment
from tilewright.bench.timers import over
from tilewright.bench.timing import Contest, Workload, matches


def _by_matmul(x: Any, h_res: Any, h_out: Any, h_post: Any) -> Any:
    return (h_res.mT @ x.float() + h_post[..., None] * h_out[:, None]).to(x.dtype)


def _by_broadcast(x: Any, h_res: Any, h_out: Any, h_post: Any) -> Any:
    mixed = (h_res[..., None] * x[:, :, None]).sum(1)
    return (mixed + h_post[..., None] * h_out[:, None]).to(x.dtype)


def _inputs(tokens: int, n: int, width: int, env: Environment) -> tuple[Any, ...]:
    return (
        env.normal((tokens, n, width), "bfloat16"),
        env.normal((tokens, n, n), "float32"),
        env.normal((tokens, width), "bfloat16"),
        env.normal((tokens, n), "float32"),
    )


def _forward(tokens: int, n: int, width: int, env: Environment) -> Contest:
    sets = [_inputs(tokens, n, width, env) for _ in range(env.copies(tokens * (n + 1) * width * 2))]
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


def _gradients(grad: Any, x: Any, h_res: Any, h_out: Any, h_post: Any, out: Any = None) -> Any:
    return _core.mhc_post_backward(grad, x, h_res, h_out, h_post, out)


def _gradients_by_matmul(grad: Any, x: Any, h_res: Any, h_out: Any, h_post: Any) -> Any:
    g = grad.float()
    return (
        (h_res @ g).to(x.dtype),
        x.float() @ g.mT,
        (h_post[:, None] @ g)[:, 0].to(x.dtype),
        (h_out.float()[:, None] @ g.mT)[:, 0],
    )


def _gradients_by_broadcast(grad: Any, x: Any, h_res: Any, h_out: Any, h_post: Any) -> Any:
    g = grad.float()
    return (
        (h_res[..., None] * g[:, None]).sum(2).to(x.dtype),
        (x[:, :, None] * g[:, None]).sum(-1),
        (h_post[..., None] * g).sum(1).to(x.dtype),
        (h_out[:, None] * g).sum(-1),
    )


def _backward(tokens: int, n: int, width: int, env: Environment) -> Contest:
    sets = [
        (env.normal((tokens, n, width), "bfloat16"), *_inputs(tokens, n, width, env))
        for _ in range(env.copies(tokens * (2 * n + 1) * width * 2))
    ]
    outs = [[env.poisoned(t.shape, dtype_name(t.dtype)) for t in inputs] for _, *inputs in sets]

    def is_correct(gradients: Any) -> bool:
        wanted = _core.mhc_post_backward_reference(*env.some_rows(*sets[0]))
        pairs = zip(env.some_rows(*gradients), wanted, strict=True)
        return all(matches(got, want, Tolerance()) for got, want in pairs)

    nbytes = tokens * (3 * n + 2) * width * 2
    contest = Contest.of(_gradients, sets, outs, is_correct, ("copy", nbytes))
    if env.torch:
        peers = {"eager": _gradients_by_matmul, **env.compiled(_gradients_by_broadcast)}
        contest.peers = {name: over(peer, sets) for name, peer in peers.items()}
    return contest


def _workloads(*shapes: tuple[int, int]) -> list[Workload]:
    return [
        Workload(f"{name} T={tokens} n=4 D={width} bfloat16", partial(prepare, tokens, 4, width))
        for name, prepare in (("mhc_post", _forward), ("mhc_post_backward", _backward))
        for tokens, width in shapes
    ]


WORKLOADS = _workloads((1024, 4096), (512, 7168))
GPU_WORKLOADS = _workloads((8192, 4096), (4096, 7168))
