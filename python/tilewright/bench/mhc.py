"""Benchmark workloads for the hyper-connection operators, with their PyTorch peers."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import dtype_name, to_numpy
from tilewright.bench.checking import matches
from tilewright.bench.environment import Environment
from tilewright.bench.peers import Liger, liger
from tilewright.bench.timers import Call, over
from tilewright.bench.timing import Contest, Workload

_ITERS, _EPS = 20, 1e-6
_SLACK = 2.0**-19  # A GPU may keep just 16 bits of the weight.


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
        return matches(out, _core.mhc_post_reference(*inputs))

    nbytes = tokens * (2 * n + 1) * width * 2
    contest = Contest.of(tw.mhc_post, sets, outs, is_correct, ("copy", nbytes))
    if env.torch:
        peers = {"eager": _by_matmul, **env.compiled(_by_broadcast)}
        contest.peers = {name: over(peer, sets) for name, peer in peers.items()}
        contest.peers |= liger(lambda theirs: over(theirs.post, sets), env, projects=False)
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
        return all(matches(got, want) for got, want in pairs)

    nbytes = tokens * (3 * n + 2) * width * 2
    contest = Contest.of(_gradients, sets, outs, is_correct, ("copy", nbytes))
    if env.torch:
        peers = {"eager": _gradients_by_matmul, **env.compiled(_gradients_by_broadcast)}
        contest.peers = {name: over(peer, sets) for name, peer in peers.items()}
    return contest


def _parameters(n: int, width: int, env: Environment) -> tuple[Any, Any, Any]:
    mixes = n * (n + 2)
    weight = env.normal((mixes, n * width), "float32")
    weight *= (n * width) ** -0.5
    return weight, env.tensor(np.full(3, 0.5, "f")), env.normal((mixes,), "float32")


def _plain_pre(x: Any, weight: Any, scale: Any, bias: Any) -> tuple[Any, Any, Any]:
    n, wide = x.shape[1], x.float()
    flat = wide.flatten(1)
    m = flat @ weight.T * (flat.square().mean(1, keepdim=True) + _EPS).rsqrt()
    h_pre = (scale[0] * m[:, :n] + bias[:n]).sigmoid() + _EPS
    h_post = 2 * (scale[1] * m[:, n : 2 * n] + bias[n : 2 * n]).sigmoid()
    h_res = (scale[2] * m[:, 2 * n :] + bias[2 * n :]).view(-1, n, n).softmax(2) + _EPS
    for axis in [1, *[2, 1] * (_ITERS - 1)]:
        h_res = h_res / (h_res.sum(axis, keepdim=True) + _EPS)
    return (h_pre[..., None] * wide).sum(1).to(x.dtype), h_post, h_res


def _pre_matches(results: Any, x: Any, parameters: Any, env: Environment) -> bool:
    (rows,), (weight, scale, bias) = env.some_rows(x), map(to_numpy, parameters)
    wanted = _core.mhc_pre_reference(rows, (weight, scale, bias, _ITERS, _EPS, _EPS))
    pairs = zip(env.some_rows(*results), wanted, strict=True)
    return all(matches(got, want, _SLACK) for got, want in pairs)


def _pre(tokens: int, n: int, width: int, env: Environment) -> Contest:
    sets = [
        (env.normal((tokens, n, width), "bfloat16"), *_parameters(n, width, env))
        for _ in range(env.copies(tokens * n * width * 2))
    ]

    def by_liger(theirs: Liger) -> list[Call]:
        return over(theirs.pre, [(x, *theirs.parameters(*rest)) for x, *rest in sets])

    contest = Contest(
        over(tw.mhc_pre, sets),
        lambda results: _pre_matches(results, sets[0][0], sets[0][1:], env),
        ceiling=("copy", tokens * (n + 1) * width * 2),
    )
    if env.torch:
        peers = {"eager": _plain_pre, **env.compiled(_plain_pre)}
        contest.peers = {name: over(peer, sets) for name, peer in peers.items()}
        contest.peers |= liger(by_liger, env)
    return contest


def _two_calls(*arguments: Any) -> Any:
    x = tw.mhc_post(*arguments[:4])
    return x, *tw.mhc_pre(x, *arguments[4:])


def _fused(tokens: int, n: int, width: int, env: Environment) -> Contest:
    """Each set has a weight of its own, as each layer of a model does."""
    weight_bytes = n * (n + 2) * n * width * 4
    sets = [
        (*_inputs(tokens, n, width, env), *_parameters(n, width, env))
        for _ in range(env.copies(weight_bytes + tokens * (n + 1) * width * 2))
    ]

    def is_correct(results: Any) -> bool:
        x, *inputs = env.some_rows(results[0], *sets[0][:4])
        post_matches = matches(x, _core.mhc_post_reference(*inputs))
        return post_matches and _pre_matches(results[1:], results[0], sets[0][4:], env)

    return Contest(
        over(tw.mhc_post_pre, sets),
        is_correct,
        peers={"the two calls": over(_two_calls, sets)},
        ceiling=("read", weight_bytes + tokens * (2 * n + 2) * width * 2),
    )


def _plain_layer(x: Any, *parameters: Any) -> Any:
    h_in, h_post, h_res = _plain_pre(x, *parameters)
    return _by_broadcast(x, h_res, h_in, h_post)


def _plain_layer_by_matmul(x: Any, *parameters: Any) -> Any:
    h_in, h_post, h_res = _plain_pre(x, *parameters)
    return _by_matmul(x, h_res, h_in, h_post)


def _layer(tokens: int, n: int, width: int, env: Environment) -> Contest:
    """Around a sublayer that does nothing, with the gradients of x and of all parameters."""
    from tilewright.torch import HyperConnection

    torch, shape = env.torch, (tokens, n, width)
    module = HyperConnection(torch.nn.Identity(), width, n, device="meta")
    parameters = _parameters(n, width, env)
    sets = [
        (env.normal(shape, "bfloat16"), env.normal(shape, "bfloat16"))
        for _ in range(env.copies(2 * tokens * n * width * 2))
    ]

    def ours(x: Any, *leaves: Any) -> Any:
        module.weight, module.scale, module.bias = leaves
        return module(x)

    def both(function: Any, x: Any, grad: Any, parameters: Any = parameters) -> tuple[Any, ...]:
        # New leaves: a CUDA graph's capture must not meet the stream of an earlier call.
        leaves = [torch.nn.Parameter(tensor) for tensor in (x, *parameters)]
        result = function(*leaves)
        return result.detach(), *torch.autograd.grad(result, leaves, grad)

    def is_correct(results: Any) -> bool:
        """The parameters' gradients need every token, too many for the float64 reference."""
        pairs = zip(results, both(_plain_layer_by_matmul, *sets[0]), strict=True)
        return all((got - want).float().norm() < 0.01 * want.float().norm() for got, want in pairs)

    def by_liger(theirs: Liger) -> list[Call]:
        return over(partial(both, theirs.layer, parameters=theirs.parameters(*parameters)), sets)

    peers = {"eager": _plain_layer_by_matmul, **env.compiled(_plain_layer)}
    contest = Contest(
        over(partial(both, ours), sets),
        is_correct,
        peers={name: over(partial(both, peer), sets) for name, peer in peers.items()},
        # Each pass reads x for both steps; with the result and the gradients, that is nine times.
        ceiling=("copy", tokens * (9 * n + 5) * width * 2),
    )
    contest.peers |= liger(by_liger, env)
    return contest


def _workload(name: str, prepare: Callable[..., Contest], *shape: int) -> Workload:
    return Workload("{} T={} n={} D={} bfloat16".format(name, *shape), partial(prepare, *shape))


def _workloads(*shapes: tuple[int, int, int]) -> list[Workload]:
    large = {"mhc_post": _forward, "mhc_post_backward": _backward, "mhc_pre": _pre}
    if importlib.util.find_spec("torch"):
        large["HyperConnection and backward"] = _layer
    return [
        *(_workload(name, prepare, *shape) for name, prepare in large.items() for shape in shapes),
        *(_workload("mhc_post_pre", _fused, tokens, 4, 4096) for tokens in (1, 16)),
    ]


WORKLOADS = _workloads((1024, 4, 4096), (512, 4, 7168))
GPU_WORKLOADS = _workloads((8192, 4, 4096), (4096, 4, 7168), (8192, 2, 4096), (4096, 8, 4096))
