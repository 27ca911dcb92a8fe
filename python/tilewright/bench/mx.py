"""mx_quantize, and mx_matmul with its backward pass, for each kind of weights."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import to_numpy
from tilewright._formats import FORMATS, Format
from tilewright._mx import Precision, select_rows
from tilewright.bench.checking import Reference, is_close, matches
from tilewright.bench.environment import Environment
from tilewright.bench.peers import humming_matmul, torchao_matmul, torchao_quantize
from tilewright.bench.timers import Call, over
from tilewright.bench.timing import Contest, Peer, Workload

# How a row's name ends for each format of weights. MXFP4 goes without saying.
NAME_ENDINGS: dict[Format, str] = {"e2m1": "", "nvfp4": " nvfp4", "e4m3": " mxfp8"}


def _quantize(side: int, format: Format, env: Environment) -> Contest:
    size, description = side * side * 2, FORMATS[format]
    widths = description.data_bytes(side), description.block_count(side)
    sets = [(env.normal((side, side), "bfloat16"), format) for _ in range(env.copies(size))]
    arguments = [
        (*inputs, "floor", *(env.empty((side, width), "uint8") for width in widths))
        for inputs in sets
    ]

    def is_correct(parts: Any) -> bool:
        """The sample includes the row of the largest magnitude, which sets a tensor scale."""
        data, scale, _, _, tensor_scale = parts
        x = to_numpy(sets[0][0])
        rows = [*range(0, side, env.sample_step), int(np.abs(x.astype("f")).argmax()) // side]
        got = [to_numpy(part)[rows].tobytes() for part in (data, scale)]
        got.append(b"" if tensor_scale is None else to_numpy(tensor_scale).tobytes())
        return got == list(_core.mx_quantize_reference(x[rows], format, "floor"))

    ours, allocating = over(_core.mx_quantize, arguments), over(tw.mx_quantize, sets)
    contest = Contest(ours, is_correct, allocating, ceiling=("copy", size + side * sum(widths)))
    if env.torch:
        contest.peers |= torchao_quantize([x for x, _ in sets], format, env)
    return contest


class _Weights:
    """Enough copies of a matrix to keep each other out of the caches, packed and expanded."""

    def __init__(self, n: int, k: int, format: Format, env: Environment) -> None:
        self._env = env
        self._expanded: dict[str, list[Any]] = {}
        self.nbytes = n * FORMATS[format].row_bytes(k)
        b = tw.mx_quantize(env.normal((n, k), "float32"), format)
        orders = (env.tensor(env.random.permutation(n)) for _ in range(env.copies(self.nbytes)))
        self.packed = [
            tw.MXTensor(b.data[rows], b.scale[rows], format, tensor_scale=b.tensor_scale)
            for rows in orders
        ]

    def expanded(self, dtype: str) -> list[Any]:
        """What a user falls back on: weights that were dequantised ahead of time."""
        if dtype not in self._expanded:
            first = tw.mx_dequantize(self.packed[0], dtype=dtype)
            self._expanded[dtype] = [first.clone() for _ in range(self._env.copies(first.nbytes))]
        return self._expanded[dtype]


@dataclass(frozen=True)
class _Product:
    m: int
    n: int
    k: int
    precision: Precision = "exact"
    format: Format = "e2m1"
    has_float32_activations: bool = False
    """They are e4m3 otherwise."""

    @property
    def sizes(self) -> str:
        return f"M={self.m} N={self.n} K={self.k}"

    @property
    def name(self) -> str:
        activations = " float32 activations" if self.has_float32_activations else ""
        return f"mx_matmul {self.sizes} {self.precision}{NAME_ENDINGS[self.format]}{activations}"

    @property
    def row_step(self) -> int:
        """Between the rows of a result that are checked."""
        return 7 if self.m <= 512 else 61

    def weights(self, env: Environment) -> _Weights:
        return env.shared(_Weights, self.n, self.k, self.format)

    def activations(self, env: Environment) -> Any:
        x = env.normal((self.m, self.k), "float32")
        return x if self.has_float32_activations else tw.mx_quantize(x, "e4m3")


def _sampled_parts(t: tw.MXTensor[Any], step: int) -> tuple[Any, Any, str, int, Any]:
    """Some rows, on the host, as the reference takes them."""
    sample = select_rows(t, slice(None, None, step))
    tensor_scale = None if sample.tensor_scale is None else to_numpy(sample.tensor_scale)
    return to_numpy(sample.data), to_numpy(sample.scale), t.format, t.k, tensor_scale


def _is_product(
    product: _Product, a: Any, b: tw.MXTensor[Any], env: Environment, result: Any
) -> bool:
    got = to_numpy(result[:: product.row_step, :: env.sample_step])
    b_parts = _sampled_parts(b, env.sample_step)
    if product.has_float32_activations:
        pairs = _core.mx_matmul_reference(to_numpy(a[:: product.row_step]), None, b_parts, None)
    else:
        pairs = _core.mx_matmul_reference(None, _sampled_parts(a, product.row_step), b_parts, None)
    if product.precision == "exact":
        return matches(got, pairs)
    want = Reference.from_pairs(pairs, got.shape).value
    return bool(np.linalg.norm(got.astype(np.float64) - want) <= 1e-2 * np.linalg.norm(want))


def _contest(product: _Product, a: Any, out_dtype: str, env: Environment) -> Contest:
    weights = product.weights(env)
    checked, shared = (env.poisoned((product.m, product.n), out_dtype) for _ in range(2))
    a_bytes = a.nbytes if product.has_float32_activations else a.data.nbytes + a.scale.nbytes
    return Contest.of(
        partial(tw.mx_matmul, precision=product.precision),
        [(a, b) for b in weights.packed],
        [checked] + [shared] * (len(weights.packed) - 1),
        partial(_is_product, product, a, weights.packed[0], env),
        ("read", weights.nbytes + a_bytes + checked.nbytes),
    )


def _dense(a: Any, weights: _Weights, dtype: str, env: Environment) -> list[Call]:
    x = tw.mx_dequantize(a) if isinstance(a, tw.MXTensor) else a
    x = x.to(getattr(env.torch, dtype))
    return over(env.torch.mm, [(x, w.T) for w in weights.expanded(dtype)])


def has_bfloat16_units() -> bool:
    return not {"avx512_bf16", "amx"}.isdisjoint(_core.machine_info()["supported_isas"])


def _cpu_matmul(product: _Product, env: Environment) -> Contest:
    a, weights, m = product.activations(env), product.weights(env), product.m
    contest = _contest(product, a, "float32", env)
    if not env.torch:
        return contest
    if (has_bfloat16_units() or m <= 16) and not product.has_float32_activations:
        contest.peers["dense bfloat16"] = Peer(
            partial(_dense, a, weights, "bfloat16", env),
            less_precise="a bfloat16 result" if product.precision == "exact" else None,
        )
    contest.peers["dense float32"] = _dense(a, weights, "float32", env)
    if product.format != "e2m1":
        return contest
    if m == 1:  # with more rows it tends to dense float32
        contest.peers |= torchao_matmul(a, weights.packed, env)

    # Without those units PyTorch's short products are slow, and its best rate is the fairer mark.
    if not has_bfloat16_units() and m == 16:
        square = env.normal((2048, 2048), "float32")
        contest.peers["the rate of float32 2048^3"] = Peer(
            partial(over, env.torch.mm, [(square, square.clone().T)]),
            share_of_job=2048**3 / (m * product.n * product.k),
            is_yardstick=True,
        )
    return contest


def _gpu_matmul(product: _Product, env: Environment) -> Contest:
    a, weights = product.activations(env), product.weights(env)
    contest = _contest(product, a, "bfloat16", env)
    contest.peers["dense bfloat16"] = _dense(a, weights, "bfloat16", env)
    if product.format == "e2m1":
        contest.peers |= humming_matmul(a, weights.packed, env)
    return contest


def _backward(product: _Product, env: Environment) -> Contest:
    """The gradient of bfloat16 activations, from a bfloat16 gradient of the result."""
    weights, grad = product.weights(env), env.normal((product.m, product.n), "bfloat16")

    def gradient(b: tw.MXTensor[Any]) -> Any:
        return _core.mx_matmul_backward(grad, b._parts, None, "bfloat16", None)[0]

    def is_correct(result: Any) -> bool:
        rows, columns = slice(None, None, product.row_step), slice(None, None, env.sample_step)
        left = to_numpy(grad[rows]).astype(np.float64)
        right = to_numpy(tw.mx_dequantize(weights.packed[0])[:, columns]).astype(np.float64)
        got = to_numpy(result[rows, columns])
        return is_close(got, Reference(left @ right, abs(left) @ abs(right)))

    def dense(dtype: str) -> list[Call]:
        converted = grad.to(getattr(env.torch, dtype))
        return over(env.torch.mm, [(converted, w) for w in weights.expanded(dtype)])

    fewest_bytes = weights.nbytes + 2 * product.m * (product.n + product.k)
    contest = Contest(
        [partial(gradient, b) for b in weights.packed], is_correct, ceiling=("read", fewest_bytes)
    )
    if env.torch:
        on_cpu = ["bfloat16", "float32"] if has_bfloat16_units() else ["float32"]
        dtypes = ["bfloat16"] if env.is_gpu else on_cpu
        contest.peers |= {f"dense {dtype}": Peer(partial(dense, dtype)) for dtype in dtypes}
    return contest


def _quantize_workloads(side: int) -> list[Workload]:
    formats: list[Format] = ["e2m1", "nvfp4"]
    return [
        Workload(f"mx_quantize {side}x{side} bfloat16 to {each}", partial(_quantize, side, each))
        for each in formats
    ]


def _cpu_workload(product: _Product) -> Workload:
    return Workload(product.name, partial(_cpu_matmul, product))


def _backward_workload(m: int, n: int, k: int, format: Format) -> Workload:
    product = _Product(m, n, k, format=format)
    name = f"mx_matmul_backward {product.sizes}{NAME_ENDINGS[format]}"
    return Workload(name, partial(_backward, product))


def _exact_cpu_workloads(n: int, k: int, format: Format) -> list[Workload]:
    forward = [_cpu_workload(_Product(m, n, k, format=format)) for m in (512, 128, 16, 1)]
    return [_backward_workload(512, n, k, format), *forward]


def _gpu_workloads(rows: list[int], precision: Precision, format: Format) -> list[Workload]:
    products = [_Product(m, 8192, 8192, precision, format) for m in rows]
    return [Workload(product.name, partial(_gpu_matmul, product)) for product in products]


# Rows with the same weights are neighbours, so that those are made once.
WORKLOADS = [
    *_quantize_workloads(4096),
    *_exact_cpu_workloads(4096, 4096, "e2m1"),
    _cpu_workload(_Product(128, 4096, 4096, has_float32_activations=True)),
    *(_cpu_workload(_Product(m, 4096, 4096, "fast")) for m in (512, 128, 16, 1)),
    *_exact_cpu_workloads(5760, 2880, "e2m1"),
    *_exact_cpu_workloads(4096, 4096, "e4m3"),
    *_exact_cpu_workloads(4096, 4096, "nvfp4"),
]
GPU_WORKLOADS = [
    *_quantize_workloads(8192),
    *_gpu_workloads([1, 16, 64, 128, 1024, 4096], "exact", "e2m1"),
    *_gpu_workloads([64, 128, 1024, 4096], "fast", "e2m1"),
    *(_backward_workload(m, 8192, 8192, "e2m1") for m in (128, 4096)),
    *_gpu_workloads([1, 16, 128, 1024], "exact", "nvfp4"),
]
