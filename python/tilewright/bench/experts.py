"""The expert block of gpt-oss-20b, laid out as its checkpoint is, with bfloat16 tokens."""

from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright._adapter import to_numpy
from tilewright._experts import mx_experts
from tilewright._mx import Precision
from tilewright._types import Array
from tilewright.bench.environment import Environment
from tilewright.bench.timers import Call, over
from tilewright.bench.timing import Contest, Peer, Workload

EXPERTS, SLOTS, WIDTH = 32, 4, 2880
EXPERT_BYTES = 3 * WIDTH * WIDTH * 17 // 32
ALPHA, LIMIT = 1.702, 7.0


class _Layer:
    def __init__(self, env: Environment) -> None:
        def matrices(rows: int) -> tuple[tw.MXTensor[Any], Any]:
            words = env.random.integers(0, 2**64, (EXPERTS, rows, WIDTH // 16), np.uint64)
            scales = env.random.integers(119, 122, (EXPERTS, rows, WIDTH // 32), np.uint8)
            packed = tw.MXTensor(env.tensor(words.view(np.uint8)), env.tensor(scales), "e2m1")
            return packed, env.normal((EXPERTS, rows), "bfloat16")

        self._first, self._second = matrices(2 * WIDTH), matrices(WIDTH)
        (both, bias), (down, down_bias) = self._first, self._second
        gate, up = (tw.MXTensor(both.data[:, i::2], both.scale[:, i::2], "e2m1") for i in (0, 1))
        self.run = partial(
            mx_experts,
            gate=gate,
            up=up,
            down=down,
            gate_bias=bias[:, ::2],
            up_bias=bias[:, 1::2],
            down_bias=down_bias,
            alpha=ALPHA,
            limit=LIMIT,
            up_offset=1.0,
            out_dtype="bfloat16",
        )

    def expert(self, e: int, token: Array) -> Array:
        """In NumPy, on expanded weights."""

        def product(weights: tw.MXTensor[Any], bias: Any, values: Array) -> Array:
            matrix = tw.mx_dequantize(tw.MXTensor(weights.data[e], weights.scale[e], "e2m1"))
            result: Array = to_numpy(matrix) @ values + to_numpy(bias[e]).astype(np.float32)
            return result

        both = product(*self._first, token)
        g, u = np.minimum(both[::2], LIMIT), np.clip(both[1::2], -LIMIT, LIMIT)
        return product(*self._second, g / (1 + np.exp(-ALPHA * g)) * (u + 1))

    def is_correct(self, inputs: tuple[Any, ...], precision: Precision, result: Any) -> bool:
        """Judges the last token. The hidden values and the result may be rounded to bfloat16."""
        x, index, weight, got = (to_numpy(t[-1]).astype(np.float32) for t in (*inputs, result))
        want = weight @ np.stack([self.expert(int(e), x) for e in index])
        if precision == "fast":
            return bool(np.linalg.norm(got - want) <= 2e-2 * np.linalg.norm(want))
        return bool(np.abs(got - want).max() <= np.abs(want).max() / 100)


def _inputs(index: Array, env: Environment) -> tuple[Any, ...]:
    x = env.normal((len(index), WIDTH), "bfloat16")
    return x, env.tensor(index), env.probabilities(index.shape, "bfloat16")


def _random_index(tokens: int, env: Environment) -> Array:
    return env.random.random((tokens, EXPERTS)).argsort()[:, :SLOTS]


def _decode(tokens: int, precision: Precision, env: Environment) -> Contest:
    """Each call moves on to other experts, so that it finds none of its weights in a cache."""
    layer, index = _Layer(env), _random_index(tokens, env)
    used, ranks = np.unique(index, return_inverse=True)
    steps = [(ranks.reshape(index.shape) + step) % EXPERTS for step in range(0, EXPERTS, SLOTS)]
    order = env.random.permutation(EXPERTS)
    sets = [_inputs(order[step], env) for step in steps]
    return Contest(
        over(partial(layer.run, precision=precision), sets),
        partial(layer.is_correct, sets[0], precision),
        ceiling=("read", len(used) * EXPERT_BYTES),
    )


def _dense(rows: int, dtype: str, env: Environment) -> list[Call]:
    """The work of so many slots, as one product with one expert's three matrices, expanded."""
    x, w = env.normal((rows, WIDTH), dtype), env.normal((3 * WIDTH, WIDTH), dtype)
    return over(env.torch.mm, [(x, w.T)])


def _prefill(tokens: int, peers: dict[str, int], rounds: int | None, env: Environment) -> Contest:
    """`peers` has the rows of each dtype's product. Their time is scaled to all the slots."""
    layer, inputs = _Layer(env), _inputs(_random_index(tokens, env), env)
    contest = Contest(
        over(layer.run, [inputs]), partial(layer.is_correct, inputs, "exact"), rounds=rounds
    )
    for dtype, rows in peers.items() if env.torch else []:
        calls = partial(_dense, rows, dtype, env)
        contest.peers[f"dense {dtype}"] = Peer(calls, share_of_job=rows / (tokens * SLOTS))
    return contest


def _prefill_workload(peers: dict[str, int], rounds: int | None = None) -> Workload:
    return Workload("gpt-oss experts T=2048 exact", partial(_prefill, 2048, peers, rounds))


def _decode_workloads(precision: Precision) -> list[Workload]:
    return [
        Workload(f"gpt-oss experts T={tokens} {precision}", partial(_decode, tokens, precision))
        for tokens in (16, 1)
    ]


WORKLOADS = [
    # It takes seconds on a few cores, and bfloat16 without units of its own far longer.
    _prefill_workload({"bfloat16": 256, "float32": 2048}, rounds=5),
    *_decode_workloads("fast"),
    *_decode_workloads("exact"),
]
GPU_WORKLOADS = [_prefill_workload({"bfloat16": 2048 * SLOTS}), *_decode_workloads("exact")]
