"""Random calls of the operators on lists of gradients."""

import numpy as np

import tilewright as tw
from random_calls.draw import F32, F64, FLOATS, Case, Expected, doubles
from tilewright import _core

INT64 = np.dtype(np.int64)


def _tensors(draw, writable=False):
    """By name. Their squares may overflow or underflow."""
    count = draw.pick([1, 1, 2, 3, 5, 12])
    tensors = {}
    for i in range(count):
        dtype, size = draw.pick([*FLOATS, F64]), draw.extents(1, 2**17 // count)[0]
        scale = draw.pick([1, 1, 1, 1e-30, 1e30]) if dtype != np.float16 else 1
        values = draw.floats(draw.axes(size), dtype, lambda x, scale=scale: x * scale)
        tensors[f"tensors[{i}]"] = values.copy() if writable else values
    return tensors


def _counts(tensors):
    values = doubles(*tensors.values())
    return [
        Expected(np.array([test(array).sum() for array in values]), INT64)
        for test in (np.isnan, np.isinf)
    ]


def _norm(tensors, order=2):
    sizes = np.concatenate([abs(array).ravel() for array in doubles(*tensors.values())])
    largest = sizes.max(initial=0)
    if order < np.inf and 0 < largest < np.inf:
        largest *= ((sizes / largest) ** order).sum() ** (1 / order)
    return Expected(np.asarray(largest), F64, largest * 2.0**-18)


def _scaled(tensors, factor):
    products = [array * factor for array in doubles(*tensors.values())]
    return [
        Expected(product, array.dtype, abs(product) * 2.0**-22)
        for product, array in zip(products, tensors.values(), strict=True)
    ]


def non_finite_check(draw):
    draw.has_special_values = draw.chance(0.5)
    tensors = _tensors(draw)
    flag = any(counts.value.any() for counts in _counts(tensors))
    want = Expected(np.array([flag], F64), F32)
    return Case(lambda **given: tw.non_finite_check(given.values()), tensors, [want], free=tensors)


def gradient_report(draw):
    tensors = _tensors(draw)
    wanted = [_norm(tensors), *_counts(tensors)]
    return Case(lambda **given: tw.gradient_report(given.values()), tensors, wanted, free=tensors)


# GradScaler and clip_grad_norm_ come down to the calls below.
def norm_of_any_order(draw):
    tensors, order = _tensors(draw), draw.pick([1, 3, 0.5, np.inf])
    return Case(
        lambda **given: _core.gradient_report(tuple(given.values()), order),
        tensors,
        [_norm(tensors, order), *_counts(tensors)],
        free=tensors,
    )


def check_and_unscale(draw):
    def call(inv_scale, **given):
        return *_core.check_and_unscale(tuple(given.values()), inv_scale), *given.values()

    tensors, factor = _tensors(draw, writable=True), np.asarray(draw.pick([1, 2**-16, 0.3]), F32)
    wanted = [*_counts(tensors), *_scaled(tensors, float(factor))]
    return Case(call, {"inv_scale": factor} | tensors, wanted, free=tensors, written=tensors)


def clip_to_norm(draw):
    def call(norm, **given):
        _core.clip_to_norm(tuple(given.values()), norm, 1.0)
        return tuple(given.values())

    tensors, norm = _tensors(draw, writable=True), draw.pick([0.5, 3.0, 1e20])
    wanted = _scaled(tensors, min(1, 1 / (norm + 1e-6)))
    return Case(call, {"norm": np.asarray(norm)} | tensors, wanted, free=tensors, written=tensors)


OPERATORS = [non_finite_check, gradient_report] * 2
OPERATORS += [norm_of_any_order, check_and_unscale, clip_to_norm]
