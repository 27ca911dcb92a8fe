"""Checks that time and memory grow no faster than the job, at ten times the benchmarks' sizes.

Give words to run only the jobs whose titles hold one of them. docs/testing.md has the method.
"""

import ctypes
import math
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import tilewright as tw
from tilewright import _adapter, _core
from tilewright._experts import mx_experts
from tilewright._formats import FORMATS

GROWTH = 10
LIMIT = 1.5 * GROWTH  # times drift, and a larger job may take another kernel with other buffers
SMALL_BYTES = 1 << 20  # less than this is a buffer or a flag, which may come and go
BF16, F32 = torch.bfloat16, torch.float32

Call = Callable[[], Any]


def repeated(draw: Callable[[int], torch.Tensor], *shape: int) -> torch.Tensor:
    """Drawing gigabytes would take longer than the jobs."""
    period, count = 1_000_003, math.prod(shape)
    return draw(min(period, count)).repeat(-(-count // period))[:count].view(shape)


def normal(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return repeated(partial(torch.randn, dtype=dtype), *shape)


def packed(*shape: int) -> tw.MXTensor[torch.Tensor]:
    *rows, k = shape
    mxfp4 = FORMATS["e2m1"]
    width, blocks = mxfp4.data_bytes(k), mxfp4.block_count(k)
    data = repeated(lambda count: torch.randint(256, (count,), dtype=torch.uint8), *rows, width)
    return tw.MXTensor(data, torch.full((*rows, blocks), 120, dtype=torch.uint8), mxfp4.name)


def training(function: Callable[..., Any], *inputs: torch.Tensor) -> Call:
    """Forward and backward."""

    def step() -> Any:
        results = function(*leaves)
        first = results[0] if isinstance(results, tuple) else results
        return torch.autograd.grad(first, leaves, first.detach())

    leaves = [tensor.requires_grad_() for tensor in inputs]
    return step


def softmax(function: Callable[..., Any], dtype: torch.dtype, rows: int, cols: int) -> Call:
    return partial(function, normal(dtype, rows, cols), normal(dtype, rows, cols))


def finite(function: Callable[..., Any], count: int, length: int) -> Call:
    return partial(function, normal(F32, count, length).unbind())


def mhc_post(tokens: int, width: int) -> Call:
    x, h_out = normal(BF16, tokens, 4, width), normal(BF16, tokens, width)
    return training(tw.mhc_post, x, normal(F32, tokens, 4, 4), h_out, normal(F32, tokens, 4))


def mhc_pre(tokens: int, width: int) -> Call:
    parameters = normal(F32, 24, 4 * width) / width**0.5, normal(F32, 3), normal(F32, 24)
    return training(tw.mhc_pre, normal(BF16, tokens, 4, width), *parameters)


def scatter(function: Callable[..., Any], rows: int, width: int, segments: int) -> Call:
    index = torch.randint(segments, (rows,))
    call = partial(function, index=index, dim=0, dim_size=segments)
    return training(call, normal(F32, rows, width))


def scatter_mean_div(rows: int, width: int) -> Call:
    return partial(tw.scatter_mean_div, normal(F32, rows, width), torch.randint(5, (rows,)))


def quantize(rows: int, k: int) -> Call:
    x = normal(BF16, rows, k)
    return lambda: tw.mx_dequantize(tw.mx_quantize(x, "e2m1"), dtype=BF16)


def matmul(m: int, n: int, k: int) -> Call:
    return training(partial(tw.mx_matmul, b=packed(n, k)), normal(BF16, m, k))


def grouped(groups: int, rows_each: int) -> Call:
    offsets = torch.arange(groups + 1) * rows_each
    call = partial(tw.mx_grouped_matmul, b=packed(groups, 2880, 2880), offsets=offsets)
    return training(call, normal(BF16, groups * rows_each, 2880))


def experts(tokens: int, inner: int) -> Call:
    matrices = packed(32, inner, 2880), packed(32, inner, 2880), packed(32, 2880, inner)
    routing = torch.rand(tokens, 32).topk(4)
    x = normal(BF16, tokens, 2880)
    return partial(mx_experts, x, routing.indices, routing.values, *matrices)


def jobs() -> Iterator[tuple[str, Callable[..., Call], dict[str, int], list[str]]]:
    """Each one's name, its usual sizes, and those that grow, in turn or "together+with" others."""
    for function in (tw.softmax_grad_front, tw.softmax_grad):
        for dtype, rows, cols in [(BF16, 4096, 4096), (F32, 262144, 64), (BF16, 128, 131072)]:
            prepare = partial(softmax, function, dtype)
            yield function.__name__, prepare, {"rows": rows, "cols": cols}, ["rows", "cols"]
    for check in (tw.non_finite_check, tw.gradient_report):
        prepare = partial(finite, check)
        yield check.__name__, prepare, {"count": 148, "length": 840_000}, ["length"]
        yield check.__name__, prepare, {"count": 5000, "length": 1000}, ["count"]
    for step in (mhc_post, mhc_pre):
        yield step.__name__, step, {"tokens": 1024, "width": 4096}, ["tokens", "width"]
    for reduce, width in [
        (tw.scatter_mean, 64),
        (tw.scatter_mean, 4),
        (tw.scatter_max, 64),
        (tw.scatter_softmax, 4),
    ]:
        sizes = {"rows": 500_000, "width": width, "segments": 12_500}
        yield reduce.__name__, partial(scatter, reduce), sizes, ["rows", "rows+segments", "width"]
    yield "scatter_mean_div", scatter_mean_div, {"rows": 500_000, "width": 64}, ["rows", "width"]
    yield "mx_quantize", quantize, {"rows": 4096, "k": 4096}, ["rows", "k"]
    for m in (1, 16, 512):
        yield "mx_matmul", matmul, {"m": m, "n": 4096, "k": 4096}, ["m", "n", "k"]
    yield "mx_grouped_matmul", grouped, {"groups": 32, "rows_each": 2}, ["groups", "rows_each"]
    yield "mx_experts", experts, {"tokens": 16, "inner": 2880}, ["tokens"]
    yield "mx_experts", experts, {"tokens": 2048, "inner": 288}, ["tokens", "inner"]


def measure(call: Call, evict: Call) -> tuple[float, int]:
    """The least seconds of a few calls, and the bytes of one call's results and scratch memory."""

    def counted(*request: Any) -> Any:
        tensor = _adapter.empty(*request)
        allocations.append(tensor.nbytes)
        return tensor

    allocations: list[int] = []
    _core.allocate_with(counted)
    call()
    _core.allocate_with(None)
    seconds: list[float] = []
    while len(seconds) < 7 and sum(seconds) < 2:
        evict()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return min(seconds), sum(allocations)


def main(words: list[str]) -> bool:
    # Small results would otherwise reuse their pages, and only large ones pay for new ones.
    m_mmap_threshold = -3
    ctypes.CDLL(None).mallopt(m_mmap_threshold, 128 << 10)
    evict = torch.ones(50_000_000).sum
    passed = True
    for name, prepare, sizes, growing in jobs():
        title = " ".join([name, *(f"{axis}={size}" for axis, size in sizes.items())])
        if words and not any(word in title for word in words):
            continue
        larger = [sizes | {a: GROWTH * sizes[a] for a in axes.split("+")} for axes in growing]
        # The usual size comes last: a process's first new pages are slow, which would flatter us.
        *grown, (seconds, memory) = (measure(prepare(**s), evict) for s in [*larger, sizes])
        print(f"{title}: {seconds * 1e3:.2f} ms, {memory / 1e6:.1f} MB")
        for axes, (more_seconds, more_memory) in zip(growing, grown, strict=True):
            slower, hungrier = more_seconds / seconds, more_memory / max(memory, SMALL_BYTES)
            is_fine = max(slower, hungrier) <= LIMIT
            verdict = "" if is_fine else "  TOO FAST A GROWTH"
            print(f"  {axes:14} time {slower:4.1f}x  memory {hungrier:4.1f}x{verdict}", flush=True)
            passed &= is_fine
    return passed


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
