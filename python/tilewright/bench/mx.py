from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import to_numpy
from tilewright._compare import Reference, Tolerance
from tilewright._mx import Precision
from tilewright.bench.environment import Environment
from tilewright.bench.peers import humming_matmul, torchao_matmul, torchao_quantize
from tilewright.bench.timers import Call, over
from tilewright.bench.timing import Contest, Peer, Workload, matches


def _quantize(side: int, env: Environment) -> Contest:
    size = side * side * 2
    sets = [(env.normal((side, side), "bfloat16"), "e2m1") for _ in range(env.copies(size))]
    arguments = [
        (*inputs, "floor", *(env.empty((side, side // part), "uint8") for part in (2, 32)))
        for inputs in sets
    ]

    def is_correct(parts: Any) -> bool:
        x, data, scale = env.some_rows(sets[0][0], *parts[:2])
        return (data.tobytes(), scale.tobytes()) == _core.mx_quantize_reference(x, "e2m1", "floor")[
            :2
        ]

    ours, allocating = over(_core.mx_quantize, arguments), over(tw.mx_quantize, sets)
    contest = Contest(ours, is_correct, allocating, ceiling=("copy", size + size // 64 * 17))
    if env.torch:
        contest.peers |= torchao_quantize([x for x, _ in sets], env)
    return contest


def _is_product(
    result: Any, a: tw.MXTensor[Any], b: tw.MXTensor[Any], precision: Precision, env: Environment
) -> bool:
    def some_rows(t: tw.MXTensor[Any], step: int) -> tuple[Any, Any, str, int, None]:
        return to_numpy(t.data[::step]), to_numpy(t.scale[::step]), t.format, t.k, None

    a_step, b_step = 7 if a.shape[0] <= 512 else 61, env.sample_step
    got = to_numpy(result[::a_step, ::b_step])
    pairs = _core.mx_matmul_reference(None, some_rows(a, a_step), some_rows(b, b_step), None)
    if precision == "exact":
        return matches(got, pairs, Tolerance())
    want = Reference.from_pairs(pairs, got.shape).value
    return bool(np.linalg.norm(got.astype(np.float64) - want) <= 1e-2 * np.linalg.norm(want))


def _operands(m: int, n: int, k: int, env: Environment) -> list[tuple[Any, Any]]:
    a = tw.mx_quantize(env.normal((m, k), "float32"), "e4m3")
    b = tw.mx_quantize(env.normal((n, k), "float32"), "e2m1")

    def shuffled_weights() -> tw.MXTensor[Any]:
        rows = env.tensor(env.random.permutation(n))
        return tw.MXTensor(b.data[rows], b.scale[rows], "e2m1")

    return [(a, shuffled_weights()) for _ in range(env.copies(n * k * 17 // 32))]


def _contest(
    sets: list[tuple[Any, Any]], out_dtype: str, precision: Precision, env: Environment
) -> Contest:
    a, b = sets[0]
    (m, k), (n, _) = a.shape, b.shape
    checked, shared = (env.poisoned((m, n), out_dtype) for _ in range(2))
    return Contest.of(
        partial(tw.mx_matmul, precision=precision),
        sets,
        [checked] + [shared] * (len(sets) - 1),
        lambda result: _is_product(result, a, b, precision, env),
        ("read", n * k * 17 // 32 + m * k * 33 // 32 + checked.nbytes),
    )


def _dense(operands: tuple[Any, Any], dtype: str, env: Environment) -> list[Call]:
    """What a user falls back on: products with weights that were expanded ahead of time."""
    x, w = (tw.mx_dequantize(operand, dtype=dtype) for operand in operands)
    return over(env.torch.mm, [(x, w.clone().T) for _ in range(env.copies(w.nbytes))])


def _cpu_matmul(m: int, n: int, k: int, precision: Precision, env: Environment) -> Contest:
    sets = _operands(m, n, k, env)
    contest = _contest(sets, "float32", precision, env)
    if not env.torch:
        return contest
    has_bfloat16_units = "avx512_bf16" in _core.machine_info()["supported_isas"]
    if has_bfloat16_units or m <= 16:
        contest.peers["dense bfloat16"] = Peer(
            partial(_dense, sets[0], "bfloat16", env),
            less_precise="a bfloat16 result" if precision == "exact" else None,
        )
    contest.peers["dense float32"] = _dense(sets[0], "float32", env)
    if m == 1:  # with more rows it tends to dense float32
        contest.peers |= torchao_matmul(sets, env)

    # Without those units PyTorch's short products are slow, and its best rate is the fairer mark.
    if not has_bfloat16_units and m == 16:
        square = env.normal((2048, 2048), "float32")
        contest.peers["the rate of float32 2048^3"] = Peer(
            partial(over, env.torch.mm, [(square, square.clone().T)]),
            share_of_job=2048**3 / (m * n * k),
            is_yardstick=True,
        )
    return contest


def _gpu_matmul(m: int, precision: Precision, env: Environment) -> Contest:
    sets = _operands(m, 8192, 8192, env)
    contest = _contest(sets, "bfloat16", precision, env)
    contest.peers["dense bfloat16"] = _dense(sets[0], "bfloat16", env)
    contest.peers |= humming_matmul(sets, env)
    return contest


def _quantize_workload(side: int) -> Workload:
    return Workload(f"mx_quantize {side}x{side} bfloat16 to e2m1", partial(_quantize, side))


def _cpu_matmul_workload(m: int, n: int, k: int, precision: Precision) -> Workload:
    name = f"mx_matmul M={m} N={n} K={k} {precision}"
    return Workload(name, partial(_cpu_matmul, m, n, k, precision))


def _gpu_matmul_workload(m: int, precision: Precision) -> Workload:
    name = f"mx_matmul M={m} N=8192 K=8192 {precision}"
    return Workload(name, partial(_gpu_matmul, m, precision))


WORKLOADS = [
    _quantize_workload(4096),
    *(_cpu_matmul_workload(m, 4096, 4096, "exact") for m in (512, 16, 1)),
    *(_cpu_matmul_workload(m, 5760, 2880, "exact") for m in (512, 16, 1)),
    *(_cpu_matmul_workload(m, 4096, 4096, "fast") for m in (512, 16, 1)),
]
GPU_WORKLOADS = [
    _quantize_workload(8192),
    *(_gpu_matmul_workload(m, "exact") for m in (1, 16, 64, 128, 1024, 4096)),
    *(_gpu_matmul_workload(m, "fast") for m in (64, 128, 1024, 4096)),
]
