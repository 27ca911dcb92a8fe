from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._compare import Tolerance
from tilewright.bench.environment import Environment, copies, to_numpy
from tilewright.bench.timing import Contest, Workload, matches, over


def _quantize(env: Environment) -> Contest:
    shape, size = (4096, 4096), 4096 * 4096 * 2
    sets = [(env.normal(shape, "bfloat16"), "e2m1") for _ in range(copies(size))]
    outs = [(env.empty((4096, 2048), "uint8"), env.empty((4096, 128), "uint8")) for _ in sets]
    arguments = [(*inputs, "floor", *out) for inputs, out in zip(sets, outs, strict=True)]

    def is_correct() -> bool:
        got = tuple(to_numpy(part)[::31].tobytes() for part in outs[0])
        return got == _core.mx_quantize_reference(to_numpy(sets[0][0])[::31], "e2m1", "floor")

    ours, allocating = over(_core.mx_quantize, arguments), over(tw.mx_quantize, sets)
    return Contest(ours, is_correct, allocating, ceiling=("copy", size + size // 64 * 17))


def _some_rows(t: tw.MXTensor[Any], step: int) -> tuple[Any, Any, str, int]:
    return to_numpy(t.data)[::step], to_numpy(t.scale)[::step], t.format, t.k


def _add_dense_peers(contest: Contest, a: Any, b: Any, env: Environment) -> None:
    """What a user falls back on: products with weights that were expanded ahead of time."""
    (m, k), (n, _) = a.shape, b.shape
    has_bfloat16_units = "avx512_bf16" in _core.machine_info()["supported_isas"]
    dtypes = ["bfloat16", "float32"] if has_bfloat16_units or m <= 16 else ["float32"]
    for dtype in dtypes:
        x, w = (tw.mx_dequantize(operand, dtype=dtype) for operand in (a, b))
        sets = [(x, w.clone().T) for _ in range(copies(w.nbytes))]
        contest.peers[f"dense {dtype}"] = over(env.torch.mm, sets)

    # Without those units PyTorch's short products are slow, and its best rate is the fairer mark.
    if not has_bfloat16_units and m == 16:
        name, square = "at the rate of float32 2048^3", env.normal((2048, 2048), "float32")
        contest.peers[name] = over(env.torch.mm, [(square, square.clone().T)])
        contest.peer_work[name] = 2048**3 / (m * n * k)


def _matmul(m: int, n: int, k: int, env: Environment) -> Contest:
    a = tw.mx_quantize(env.normal((m, k), "float32"), "e4m3")
    b = tw.mx_quantize(env.normal((n, k), "float32"), "e2m1")

    def shuffled_weights() -> tw.MXTensor[Any]:
        rows = env.random.permutation(n)
        data, scale = (env.tensor(np.take(to_numpy(part), rows, 0)) for part in (b.data, b.scale))
        return tw.MXTensor(data, scale, "e2m1")

    weight_bytes = n * k * 17 // 32
    sets = [(a, shuffled_weights()) for _ in range(copies(weight_bytes))]
    outs = [env.poisoned((m, n), "float32")] * len(sets)

    def is_correct() -> bool:
        contest.ours[0]()
        want = _core.mx_matmul_reference(None, _some_rows(a, 7), _some_rows(sets[0][1], 31), None)
        return matches(to_numpy(outs[0])[::7, ::31], want, Tolerance())

    nbytes = weight_bytes + m * k * 33 // 32 + m * n * 4
    contest = Contest.of(tw.mx_matmul, sets, outs, is_correct, ("read", nbytes))
    if env.torch:
        _add_dense_peers(contest, a, b, env)
    return contest


WORKLOADS = [
    Workload("mx_quantize 4096x4096 bfloat16 to e2m1", _quantize),
    *(
        Workload(f"mx_matmul M={m} N={n} K={k}", partial(_matmul, m, n, k))
        for n, k in [(4096, 4096), (5760, 2880)]
        for m in (1, 16, 512)
    ),
]
