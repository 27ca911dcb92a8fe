"""The expert block of gpt-oss-20b, laid out as its checkpoint is, with bfloat16 tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import to_numpy
from tilewright._experts import mx_experts
from tilewright._formats import FORMATS, Format
from tilewright._mx import Precision, select_rows
from tilewright._types import Array
from tilewright.bench.environment import Environment
from tilewright.bench.mx import NAME_ENDINGS
from tilewright.bench.timers import Call, over
from tilewright.bench.timing import Contest, Peer, Workload

EXPERTS, SLOTS, WIDTH = 32, 4, 2880
ALPHA, LIMIT, UP_OFFSET = 1.702, 7.0, 1.0

# With scale bytes from these ranges, weights are about 0.03 in size, as the model's are.
_SCALE_BYTES: dict[Format, tuple[int, int]] = {
    "e2m1": (119, 122),
    "e4m3": (113, 116),
    "nvfp4": (0x68, 0x7F),
}
_TENSOR_SCALES = (3e-5, 6e-5)


def _random_codes(rows: int, format: Format, env: Environment) -> Array:
    """[E, rows, bytes]. Quantising so many random numbers would take longer than the timing."""
    description = FORMATS[format]
    if description.bits == 4:  # every code is a number
        shape = (EXPERTS, rows, description.data_bytes(WIDTH) // 8)
        return env.random.integers(0, 2**64, shape, np.uint64).view(np.uint8)
    pool = to_numpy(tw.mx_quantize(env.normal((rows + EXPERTS, WIDTH), "float32"), format).data)
    return np.stack([pool[expert : expert + rows] for expert in range(EXPERTS)])


def _random_matrices(count: int, format: Format, env: Environment) -> list[tw.MXTensor[Any]]:
    """So many [E, WIDTH, WIDTH] tensors, whose rows take turns in memory."""
    description, rows = FORMATS[format], count * WIDTH
    data = env.tensor(_random_codes(rows, format, env))
    shape = (EXPERTS, rows, description.block_count(WIDTH))
    scale = env.tensor(env.random.integers(*_SCALE_BYTES[format], shape, np.uint8))

    def matrix(i: int) -> tw.MXTensor[Any]:
        factors = None
        if description.has_tensor_scale:
            factors = env.tensor(env.random.uniform(*_TENSOR_SCALES, (EXPERTS, 1)), "float32")
        return tw.MXTensor(data[:, i::count], scale[:, i::count], format, tensor_scale=factors)

    return [matrix(i) for i in range(count)]


def _last_token(*tensors: Any) -> list[Array]:
    return [to_numpy(tensor[-1]).astype(np.float32) for tensor in tensors]


def _is_near(got: Array, want: Array) -> bool:
    """The hidden values and the result may be rounded to bfloat16."""
    return bool(np.abs(got - want).max() <= np.abs(want).max() / 100)


class _Expert:
    """One expert at work on one token, in NumPy, on expanded weights."""

    def __init__(self, layer: "_Layer", number: int, token: Array) -> None:
        self._gate, self._up, self._down = (
            to_numpy(tw.mx_dequantize(select_rows(matrix, number))) for matrix in layer.matrices
        )
        gate_bias, up_bias, down_bias = (to_numpy(b[number]).astype("f") for b in layer.biases)
        self._g = np.minimum(self._gate @ token + gate_bias, LIMIT)
        self._u = np.clip(self._up @ token + up_bias, -LIMIT, LIMIT)
        self._sigmoid = 1 / (1 + np.exp(-ALPHA * self._g))
        hidden = self._g * self._sigmoid * (self._u + UP_OFFSET)
        self.result: Array = self._down @ hidden + down_bias

    def token_gradient(self, grad: Array) -> Array:
        g, u, sigmoid, of_hidden = self._g, self._u, self._sigmoid, grad @ self._down
        of_g = of_hidden * (u + UP_OFFSET) * sigmoid * (1 + ALPHA * g * (1 - sigmoid)) * (g < LIMIT)
        of_u = of_hidden * g * sigmoid * (np.abs(u) < LIMIT)
        gradient: Array = of_g @ self._gate + of_u @ self._up
        return gradient


class _Layer:
    """Its checks judge the last token."""

    def __init__(self, format: Format, env: Environment) -> None:
        self.matrices = (*_random_matrices(2, format, env), *_random_matrices(1, format, env))
        both, down_bias = (env.normal((EXPERTS, rows), "bfloat16") for rows in (2 * WIDTH, WIDTH))
        self.biases = both[:, ::2], both[:, 1::2], down_bias
        self.expert_bytes = 3 * WIDTH * FORMATS[format].row_bytes(WIDTH)

    def forward(self, precision: Precision, x: Any, index: Any, weight: Any) -> Any:
        gate_bias, up_bias, down_bias = self.biases
        return mx_experts(
            x,
            index,
            weight,
            *self.matrices,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            alpha=ALPHA,
            limit=LIMIT,
            up_offset=UP_OFFSET,
            out_dtype="bfloat16",
            precision=precision,
        )

    def backward(self, grad: Any, x: Any, index: Any, weight: Any) -> Any:
        """The call that autograd makes for the gradients of x and weight."""
        tensors = (x, index, weight, *(matrix._parts for matrix in self.matrices), *self.biases)
        block = (*tensors, ALPHA, LIMIT, UP_OFFSET, 0, None)
        return _core.mx_experts_backward(grad, block, "bfloat16", "bfloat16")

    def is_result(self, precision: Precision, inputs: tuple[Any, ...], result: Any) -> bool:
        x, index, weight, got = _last_token(*inputs, result)
        want = weight @ np.stack([_Expert(self, int(e), x).result for e in index])
        if precision == "fast":
            return bool(np.linalg.norm(got - want) <= 2e-2 * np.linalg.norm(want))
        return _is_near(got, want)

    def are_gradients(self, grad: Any, inputs: tuple[Any, ...], results: Any) -> bool:
        of_out, x, index, weight, of_x, of_weight = _last_token(grad, *inputs, *results)
        experts = [_Expert(self, int(e), x) for e in index]
        want_x = weight @ np.stack([expert.token_gradient(of_out) for expert in experts])
        want_weight = np.stack([expert.result for expert in experts]) @ of_out
        return _is_near(of_x, want_x) and _is_near(of_weight, want_weight)


def _inputs(index: Array, env: Environment) -> tuple[Any, ...]:
    x = env.normal((len(index), WIDTH), "bfloat16")
    return x, env.tensor(index), env.probabilities(index.shape, "bfloat16")


def _random_index(tokens: int, env: Environment) -> Array:
    return env.random.random((tokens, EXPERTS)).argsort()[:, :SLOTS]


def _rotating(
    tokens: int,
    layer: _Layer,
    run: Callable[..., Any],
    judge: Callable[..., bool],
    env: Environment,
) -> Contest:
    """Each call moves on to other experts, so that it finds none of its weights in a cache."""
    index = _random_index(tokens, env)
    used, ranks = np.unique(index, return_inverse=True)
    steps = [(ranks.reshape(index.shape) + step) % EXPERTS for step in range(0, EXPERTS, SLOTS)]
    order = env.random.permutation(EXPERTS)
    sets = [_inputs(order[step], env) for step in steps]
    is_slow = tokens >= 128 and not env.is_gpu  # a call can take a good part of a second
    return Contest(
        over(run, sets),
        partial(judge, sets[0]),
        ceiling=("read", len(used) * layer.expert_bytes),
        rounds=9 if is_slow else None,
    )


def _forward(tokens: int, precision: Precision, format: Format, env: Environment) -> Contest:
    layer = env.shared(_Layer, format)
    run, judge = partial(layer.forward, precision), partial(layer.is_result, precision)
    return _rotating(tokens, layer, run, judge, env)


def _backward(tokens: int, format: Format, env: Environment) -> Contest:
    layer, grad = env.shared(_Layer, format), env.normal((tokens, WIDTH), "bfloat16")
    run, judge = partial(layer.backward, grad), partial(layer.are_gradients, grad)
    return _rotating(tokens, layer, run, judge, env)


def _dense(rows: int, dtype: str, env: Environment) -> list[Call]:
    """The work of so many slots, as one product with one expert's three matrices, expanded."""
    x, w = env.normal((rows, WIDTH), dtype), env.normal((3 * WIDTH, WIDTH), dtype)
    return over(env.torch.mm, [(x, w.T)])


def _prefill(tokens: int, peers: dict[str, int], rounds: int | None, env: Environment) -> Contest:
    """`peers` has the rows of each dtype's product. Their time is scaled to all the slots."""
    layer, inputs = env.shared(_Layer, "e2m1"), _inputs(_random_index(tokens, env), env)
    contest = Contest(
        [partial(layer.forward, "exact", *inputs)],
        partial(layer.is_result, "exact", inputs),
        rounds=rounds,
    )
    for dtype, rows in peers.items() if env.torch else []:
        calls = partial(_dense, rows, dtype, env)
        contest.peers[f"dense {dtype}"] = Peer(calls, share_of_job=rows / (tokens * SLOTS))
    return contest


def _prefill_workload(peers: dict[str, int], rounds: int | None = None) -> Workload:
    return Workload("gpt-oss experts T=2048 exact", partial(_prefill, 2048, peers, rounds))


def _forward_workloads(precision: Precision, format: Format) -> list[Workload]:
    return [
        Workload(
            f"gpt-oss experts T={tokens} {precision}{NAME_ENDINGS[format]}",
            partial(_forward, tokens, precision, format),
        )
        for tokens in (128, 16, 1)
    ]


def _backward_workload(format: Format) -> Workload:
    name = f"gpt-oss experts backward T=128{NAME_ENDINGS[format]}"
    return Workload(name, partial(_backward, 128, format))


# Rows with the same weights are neighbours, so that those are made once.
WORKLOADS = [
    # It takes seconds on a few cores, and bfloat16 without units of its own far longer.
    _prefill_workload({"bfloat16": 256, "float32": 2048}, rounds=5),
    _backward_workload("e2m1"),
    *_forward_workloads("fast", "e2m1"),
    *_forward_workloads("exact", "e2m1"),
    *_forward_workloads("exact", "e4m3"),
    _backward_workload("nvfp4"),
    *_forward_workloads("exact", "nvfp4"),
]
GPU_WORKLOADS = [
    _prefill_workload({"bfloat16": 2048 * SLOTS}),
    *_forward_workloads("exact", "e2m1"),
    *_forward_workloads("exact", "nvfp4"),
]
