"""Times the shapes between the benchmark's, and marks each cliff: a shape that runs at under half
the rate of a neighbour. With an argument, it runs only the ladders whose names contain that."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._formats import FORMATS, Format

ELEMENTS = 2**24
WEIGHT_TOKENS = 2  # reading a weight takes about as long as multiplying it with so many
BF16 = ml_dtypes.bfloat16
RANDOM = np.random.default_rng(0)

Job = tuple[Callable[[], Any], float]
"""A call, and its work in bytes or operations."""


def around(*powers: int) -> list[int]:
    return [size + step for size in powers for step in (-1, 0, 1)]


def whole_blocks(k: int, format: Format) -> int:
    return FORMATS[format].block_count(k) * FORMATS[format].block


@cache
def _pool(dtype: Any, number: int) -> Any:
    return np.tile(RANDOM.standard_normal(2**20, np.float32).astype(dtype), 3 * ELEMENTS // 2**20)


def values(number: int, dtype: Any, *shape: int, gap: int = 0) -> Any:
    """From one of a few pools, with `gap` elements after each row."""
    padded = (*shape[:-1], shape[-1] + gap)
    return _pool(dtype, number)[: np.prod(padded)].reshape(padded)[..., : shape[-1]]


def placed(number: int, dtype: Any, offset: int, *shape: int) -> Any:
    """From a pool too, starting `offset` bytes into a page."""
    pool = _pool(dtype, number)
    return pool[(offset - pool.ctypes.data) % 4096 // pool.itemsize :][: np.prod(shape)].reshape(
        shape
    )


def softmax(front: bool, dtype: Any, width: int, gap: int = 0) -> Job:
    dy, y, out = (values(i, dtype, ELEMENTS // width, width, gap=gap) for i in range(3))
    if front:
        return partial(tw.softmax_grad_front, dy, y, out=np.ones(len(y), "f")), 2 * y.nbytes
    return partial(tw.softmax_grad, dy, y, out=out), 3 * y.nbytes


def softmax_placed(width: int, lead: int) -> Job:
    """With `out` that many bytes further into its page than the inputs are into theirs."""
    offsets = enumerate([16, 16, 16 + lead])
    dy, y, out = (placed(i, "f", offset, ELEMENTS // width, width) for i, offset in offsets)
    return partial(tw.softmax_grad, dy, y, out=out), 3 * y.nbytes


def softmax_across(inner: int) -> Job:
    dy, y, out = (values(i, BF16, ELEMENTS // (256 * inner), 256, inner) for i in range(3))
    return partial(tw.softmax_grad, dy, y, dim=1, out=out), 3 * y.nbytes


def finite(width: int, gap: int) -> Job:
    x = values(0, BF16, ELEMENTS // width, width, gap=gap)
    return partial(tw.non_finite_check, [x]), x.nbytes


def mhc_post(n: int, width: int) -> Job:
    tokens = ELEMENTS // (n * width)
    x, out = (values(i, BF16, tokens, n, width) for i in (0, 2))
    rest = values(0, "f", tokens, n, n), values(1, BF16, tokens, width), values(1, "f", tokens, n)
    return partial(tw.mhc_post, x, *rest, out=out), 2 * x.nbytes + sum(t.nbytes for t in rest)


def mhc_post_backward(offset: int, width: int, n: int = 4) -> Job:
    tokens = ELEMENTS // (n * width)
    grad, x, out_x = (placed(i, BF16, offset, tokens, n, width) for i in range(3))
    rest = values(0, "f", tokens, n, n), values(3, BF16, tokens, width), values(1, "f", tokens, n)
    call = partial(_core.mhc_post_backward, grad, x, *rest, [out_x, *map(np.copy, rest)])
    return call, 3 * x.nbytes + 2 * sum(t.nbytes for t in rest)


def mhc_pre(tokens: int, n: int, width: int) -> Job:
    x, weight = values(0, BF16, tokens, n, width), values(0, "f", n * (n + 2), n * width)
    call = partial(tw.mhc_pre, x, weight, np.full(3, 0.01, "f"), values(1, "f", len(weight)))
    return call, 2 * (tokens + WEIGHT_TOKENS) * (len(weight) + 8) * n * width  # 8 for the rest


def scatter(reduce: str, width: int, rows_a_segment: int = 40) -> Job:
    rows = min(ELEMENTS // width, 2**20)
    segments = max(rows // rows_a_segment, 1)
    src, index = values(0, "f", rows, width), RANDOM.integers(0, segments, rows)
    call = partial(tw.scatter, src, index, 0, None, segments, reduce)
    return call, (rows + segments) * width * 4 + index.nbytes


def divide(width: int) -> Job:
    src, out = (values(i, "f", ELEMENTS // width, width) for i in (0, 2))
    count = RANDOM.integers(0, 9, len(src)).astype("f")
    return partial(tw.scatter_mean_div, src, count, out=out), 2 * src.nbytes + count.nbytes


def quantize(width: int, gap: int = 0, format: Format = "e2m1") -> Job:
    x = values(0, BF16, ELEMENTS // width, width, gap=gap)
    return partial(tw.mx_quantize, x, format), 2 * len(x) * whole_blocks(width, format)


def matmul(m: int, n: int, k: int, precision: str = "exact", format: Format = "e2m1") -> Job:
    b = tw.mx_quantize(values(0, BF16, n, k), format)
    call = partial(tw.mx_matmul, values(1, BF16, m, k), b, precision=precision)
    operations = 2 * (m + WEIGHT_TOKENS) * n * whole_blocks(k, format)
    return partial(call, out=values(2, "f", m, n)), operations


nvfp4_matmul = partial(matmul, format="nvfp4")


WIDTHS = [*around(4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096), 8192]
# A row of NVFP4 is whole blocks of 16, and may end in half of a 32.
NVFP4_WIDTHS = [2**power + step for power in range(6, 13) for step in (-16, 0, 16)]
NEAR_PAGES = [1920, 1984, 2016, 2048, 2080, 4032, 4064, 4096, 4128]
LEADS = [0, 16, 48, 64, 128, 256, 512, 1024]
ROWS = [1, 2, 3, 4, 5, 8, 9, 12, 13, 16, 20, 21, 32, 33, 64, 65, 128, 129, 256, 1024, 4096]
LADDERS: dict[str, tuple[Callable[[int], Job], Sequence[int]]] = {
    "softmax_grad_front, width": (partial(softmax, True, BF16), WIDTHS),
    "softmax_grad, width": (partial(softmax, False, BF16), WIDTHS),
    "softmax_grad float32, width": (partial(softmax, False, "f"), WIDTHS),
    "softmax_grad, width near whole pages": (partial(softmax, False, BF16), NEAR_PAGES),
    "softmax_grad 64 wide, lead of out": (partial(softmax_placed, 64), LEADS),
    "softmax_grad 4096 wide, lead of out": (partial(softmax_placed, 4096), LEADS),
    "softmax_grad, long rows": (lambda rows: softmax(False, BF16, ELEMENTS // rows), ROWS[:11]),
    "softmax_grad 64 wide, gap": (partial(softmax, False, BF16, 64), [0, 1, 8, 32, 64]),
    "softmax_grad 4096 wide, gap": (partial(softmax, False, BF16, 4096), [0, 1, 8, 32, 4096]),
    "softmax_grad across rows, width": (softmax_across, [1, 2, *WIDTHS[:18]]),
    "non_finite_check with a gap, width": (partial(finite, gap=1), WIDTHS),
    "mhc_post, width": (partial(mhc_post, 4), WIDTHS[6:]),
    "mhc_post, streams": (partial(mhc_post, width=4096), range(1, 10)),
    "mhc_post_backward, width": (partial(mhc_post_backward, 0), NEAR_PAGES),
    "mhc_post_backward unaligned, width": (partial(mhc_post_backward, 16), NEAR_PAGES),
    "mhc_pre, tokens": (partial(mhc_pre, n=4, width=4096), ROWS[:-1]),
    "mhc_pre, width": (partial(mhc_pre, 1024, 4), WIDTHS[9:-1]),
    "mhc_pre, streams": (partial(mhc_pre, 256, width=4096), range(1, 9)),
    "scatter_mean, width": (partial(scatter, "mean"), [1, 2, *WIDTHS]),
    "scatter_mean 4 wide, rows a segment": (partial(scatter, "mean", 4), [2**i for i in range(12)]),
    "scatter_mean 64 wide, rows a segment": (
        partial(scatter, "mean", 64),
        [2**i for i in range(12)],
    ),
    "scatter_max, width": (partial(scatter, "max"), [1, 2, *WIDTHS]),
    "scatter_mean_div, width": (divide, [1, 2, *WIDTHS]),
    "mx_quantize, width": (quantize, WIDTHS[9:]),
    "mx_quantize 64 wide, gap": (partial(quantize, 64), [0, 1, 32]),
    "mx_matmul, M": (partial(matmul, n=1024, k=4096), ROWS),
    "mx_matmul fast, M": (partial(matmul, n=1024, k=4096, precision="fast"), ROWS),
    "mx_matmul M=1, K": (lambda k: matmul(1, ELEMENTS // k, k), WIDTHS[12:]),
    "mx_matmul M=64, K": (lambda k: matmul(64, ELEMENTS // 4 // k, k), WIDTHS[12:]),
    "mx_matmul M=512, N": (lambda n: matmul(512, n, 1024), WIDTHS[:24]),
    "mx_quantize nvfp4, width": (partial(quantize, format="nvfp4"), [16, 32, *NVFP4_WIDTHS]),
    "mx_quantize nvfp4 64 wide, gap": (partial(quantize, 64, format="nvfp4"), [0, 1, 32]),
    "mx_matmul nvfp4, M": (partial(nvfp4_matmul, n=1024, k=4096), ROWS),
    "mx_matmul nvfp4 fast, M": (partial(nvfp4_matmul, n=1024, k=4096, precision="fast"), ROWS),
    "mx_matmul nvfp4 M=1, K": (lambda k: nvfp4_matmul(1, ELEMENTS // k, k), NVFP4_WIDTHS),
    "mx_matmul nvfp4 M=64, K": (lambda k: nvfp4_matmul(64, ELEMENTS // 4 // k, k), NVFP4_WIDTHS),
    "mx_matmul nvfp4 M=512, N": (lambda n: nvfp4_matmul(512, n, 1024), WIDTHS[:24]),
}


def rates(jobs: Sequence[Job]) -> list[float]:
    """In turns, so that a machine whose speed drifts slows every shape alike."""

    def seconds(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    turns = [[seconds(call) for call, _ in jobs] for _ in range(5)]
    times = [statistics.median(column) for column in zip(*turns, strict=True)]
    return [work / taken / 1e9 for (_, work), taken in zip(jobs, times, strict=True)]


def cliffs(ladder: Sequence[float]) -> Iterator[bool]:
    for at, rate in enumerate(ladder):
        yield rate < max(ladder[max(at - 1, 0) : at + 2]) / 2


def main(word: str = "") -> bool:
    found = False
    for name, (prepare, sizes) in LADDERS.items():
        if word not in name:
            continue
        ladder = rates([prepare(size) for size in sizes])
        marks = ["!" * is_cliff for is_cliff in cliffs(ladder)]
        steps = zip(sizes, ladder, marks, strict=True)
        print(f"{name}:", *(f"{size}={rate:.1f}{mark}" for size, rate, mark in steps), flush=True)
        found |= any(marks)
    return not found


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
