"""Calls that can be repeated on fresh random inputs, for the tests of what only a GPU has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

import formulas
import tilewright as tw
from backends import BF16, SUM_ERROR, assert_close, normal, product_error
from tilewright import _experts


@dataclass(frozen=True)
class Case:
    draw: Callable
    """From a random generator to a list of arrays."""
    call: Callable
    """From those arrays as tensors to one tensor, without waiting for the GPU."""
    formula: Callable
    """From the arrays to the float64 result and the sum of its terms' magnitudes."""
    dtype: type | np.dtype
    error: float = SUM_ERROR

    def check(self, got, arrays):
        assert_close(got, *self.formula(*arrays), self.dtype, self.error)


def _softmax(name, shape, dtype, dim, result_dtype):
    return Case(
        lambda random: [normal(random, shape, dtype) for _ in range(2)],
        partial(getattr(tw, name), dim=dim),
        partial(getattr(formulas, name), dim=dim),
        result_dtype,
    )


def softmax_grad_front(shape, dtype=BF16, dim=-1):
    return _softmax("softmax_grad_front", shape, dtype, dim, np.float32)


def softmax_grad(shape, dtype=BF16, dim=-1):
    return _softmax("softmax_grad", shape, dtype, dim, dtype)


def non_finite_check(sizes, dtype=BF16):
    """One NaN somewhere, and the flags of ever shorter tails of the list, which locate it."""
    starts = range(0, len(sizes), -(-len(sizes) // 16))

    def draw(random):
        arrays = [normal(random, size, dtype) for size in sizes]
        victim = arrays[random.integers(len(arrays))]
        victim.flat[random.integers(victim.size)] = np.nan
        return arrays

    def formula(*arrays):
        bad = [np.isnan(array.astype(np.float64)).any() for array in arrays]
        return np.array([any(bad[start:]) for start in starts], np.float64), 0

    def call(*tensors):
        return torch.cat([tw.non_finite_check(tensors[start:]) for start in starts])

    return Case(draw, call, formula, np.float32)


def mhc_post(tokens, n, width, dtype=BF16):
    parts = [((n, width), dtype), ((n, n), np.float32), ((width,), dtype), ((n,), np.float32)]
    return Case(
        lambda random: [normal(random, (tokens, *shape), kind) for shape, kind in parts],
        tw.mhc_post,
        formulas.mhc_post,
        dtype,
    )


def scatter_mean_div(rows, width, dtype=np.float32):
    return Case(
        lambda random: [normal(random, (rows, width), dtype), random.integers(0, 5, rows)],
        tw.scatter_mean_div,
        formulas.scatter_mean_div,
        dtype,
    )


def scatter_mean(shape, index_shape, segments, dtype=np.float32, dim=0, deterministic=True):
    """The index is skewed, so that some segments are long and some short."""

    def draw(random):
        index = (random.random(index_shape) ** 8 * segments).astype(np.int64)
        return [normal(random, shape, dtype), index]

    start = np.zeros((*shape[:dim], segments, *shape[dim + 1 :]))
    return Case(
        draw,
        partial(tw.scatter_mean, dim=dim, dim_size=segments, deterministic=deterministic),
        partial(formulas.scatter_mean, dim=dim, start=start),
        dtype,
    )


def mx_quantize(shape, format, dtype=BF16):
    """The result is each row's elements and then its scales, as floats."""

    def call(x):
        t = tw.mx_quantize(x, format)
        return torch.cat([t.data, t.scale], -1).float()

    def formula(x):
        return np.concatenate(formulas.mx_quantize(x, format, "floor"), -1).astype(np.float64), 0

    return Case(lambda random: [normal(random, shape, dtype)], call, formula, np.float32)


def _parts(random, shape, format):
    return formulas.mx_quantize(normal(random, shape, np.float32), format, "floor")


def mx_dequantize(shape, format, dtype=np.float32):
    return Case(
        lambda random: _parts(random, shape, format),
        lambda *parts: tw.mx_dequantize(tw.MXTensor(*parts, format, k=shape[-1]), dtype=dtype),
        lambda *parts: (formulas.mx_dequantize(*parts, format, shape[-1]), 0),
        dtype,
    )


def mx_matmul(m, n, k, a_kind="e4m3", b_format="e2m1", precision="exact"):
    """`a_kind` is a format or a dtype. The inputs are the bias, b's parts, and a or its parts."""
    is_mx = isinstance(a_kind, str)

    def draw(random):
        a = _parts(random, (m, k), a_kind) if is_mx else [normal(random, (m, k), a_kind)]
        return [normal(random, n, np.float32), *_parts(random, (n, k), b_format), *a]

    def call(bias, data, scale, *a):
        a = tw.MXTensor(*a, a_kind, k=k) if is_mx else a[0]
        b = tw.MXTensor(data, scale, b_format, k=k)
        return tw.mx_matmul(a, b, bias=bias, precision=precision)

    def formula(bias, data, scale, *a):
        a = formulas.mx_dequantize(*a, a_kind, k) if is_mx else a[0]
        return formulas.matmul(a, formulas.mx_dequantize(data, scale, b_format, k), bias)

    error = product_error(k) if precision == "exact" else 2.0**-8  # FP8 units keep short sums
    return Case(draw, call, formula, np.float32, error)


def mx_grouped_matmul(m, groups, n, k, dtype=BF16):
    """The groups are uneven, and leave rows out at both ends."""

    def draw(random):
        offsets = np.sort(random.random(groups + 1) ** 2 * m).astype(np.int32)
        bias = normal(random, (groups, n), np.float32)
        return [
            normal(random, (m, k), dtype),
            offsets,
            bias,
            *_parts(random, (groups, n, k), "e2m1"),
        ]

    def call(a, offsets, bias, *b):
        return tw.mx_grouped_matmul(a, tw.MXTensor(*b, "e2m1", k=k), offsets, bias=bias)

    def formula(a, offsets, bias, *b):
        want, magnitude = np.zeros((2, m, n))
        for e, matrix in enumerate(formulas.mx_dequantize(*b, "e2m1", k)):
            rows = slice(offsets[e], offsets[e + 1])
            want[rows], magnitude[rows] = formulas.matmul(a[rows], matrix, bias[e])
        return want, magnitude

    return Case(draw, call, formula, np.float32, product_error(k))


def mx_experts(tokens, slots, experts, width, inner):
    """SwiGLU in float32. Errors are measured against the largest result."""
    shapes = [(experts, inner, width), (experts, inner, width), (experts, width, inner)]

    def draw(random):
        x, weight = (normal(random, (tokens, size), np.float32) for size in (width, slots))
        index = (random.random(weight.shape) ** 2 * experts).astype(np.int64)
        return [
            x,
            index,
            weight,
            *(part for shape in shapes for part in _parts(random, shape, "e2m1")),
        ]

    def matrices(make, parts):
        return [make(*parts[2 * i : 2 * i + 2], "e2m1", k=shapes[i][2]) for i in range(3)]

    def call(x, index, weight, *parts):
        return _experts.mx_experts(x, index, weight, *matrices(tw.MXTensor, parts))

    def formula(x, index, weight, *parts):
        gate, up, down = (values[index] for values in matrices(formulas.mx_dequantize, parts))
        g, u = (np.einsum("tsih,th->tsi", matrix, x) for matrix in (gate, up))
        want = np.einsum("ts,tshi,tsi->th", weight, down, g * (1 + np.tanh(g / 2)) / 2 * u)
        return want, np.abs(want).max()

    return Case(draw, call, formula, np.float32, 4 * product_error(width + inner))
