"""Three right kernels for each operator, which add their terms in different orders."""

from functools import partial

import numpy as np

import formulas

F32 = np.float32


def one_by_one(terms):
    return np.cumsum(terms, -1, F32)[..., -1]


def pairwise(terms):
    return np.ascontiguousarray(terms).sum(-1, F32)


def lanes_backwards(terms, lanes=8):
    terms = terms[..., ::-1]
    whole = terms.shape[-1] // lanes * lanes
    partial_sums = terms[..., :whole].reshape(*terms.shape[:-1], -1, lanes).sum(-2, F32)
    return one_by_one(np.concatenate([partial_sums, terms[..., whole:]], -1))


ORDERS = [one_by_one, pairwise, lanes_backwards]


def front(dy, y, add=pairwise):
    return np.repeat(add(dy.astype(F32) * y.astype(F32))[:, None], 8, 1)


def gradient(dy, y, add=pairwise, distributed=False):
    dtype, dy, y = dy.dtype, dy.astype(F32), y.astype(F32)
    total = add(dy * y)[:, None]
    return (y * dy - y * total if distributed else y * (dy - total)).astype(dtype)


def mhc_terms(x, h_res, h_out, h_post):
    yield h_post[:, :, None] * h_out.astype(F32)[:, None]
    for j in range(x.shape[1]):
        yield h_res[:, j, :, None] * x[:, j, None].astype(F32)


def mhc(x, h_res, h_out, h_post, step=1):
    return sum(list(mhc_terms(x, h_res, h_out, h_post))[::step]).astype(x.dtype)


def mhc_by_matmul(x, h_res, h_out, h_post):
    mixed = h_res.swapaxes(1, 2) @ x.astype(F32)
    return (mixed + h_post[:, :, None] * h_out.astype(F32)[:, None]).astype(x.dtype)


def divisor(count):
    return np.where(count == 0, 1, count).astype(F32)[:, None]


def divide(src, count):
    return (src.astype(F32) / divisor(count)).astype(src.dtype)


def times_reciprocal(src, count):
    return (src.astype(F32) * (1 / divisor(count))).astype(src.dtype)


def refined_reciprocal(src, count):
    """A rough reciprocal and two of Newton's steps, as on hardware without a divider."""
    estimate = (1 / divisor(count)).astype("bfloat16").astype(F32)
    for _ in range(2):
        estimate *= 2 - divisor(count) * estimate
    return (src.astype(F32) * estimate).astype(src.dtype)


def segment_sums(src, index, segments, dtype=F32):
    cols = src.shape[1]
    sums = np.zeros(segments * cols, dtype)
    np.add.at(sums, (index[:, None] * cols + np.arange(cols)).ravel(), src.astype(dtype).ravel())
    return sums.reshape(segments, cols).astype(F32)


def counts(index, segments):
    return np.bincount(index, minlength=segments)


def mean(src, index, segments):
    return (segment_sums(src, index, segments) / divisor(counts(index, segments))).astype(src.dtype)


def mean_of_shares_backwards(src, index, segments):
    shares = src.astype(F32) * (1 / divisor(counts(index, segments)))[index]
    return segment_sums(shares[::-1], index[::-1], segments).astype(src.dtype)


def mean_by_cores(src, index, segments, cores=3):
    sums = sum(segment_sums(src[c::cores], index[c::cores], segments) for c in range(cores))
    return (sums * (1 / divisor(counts(index, segments)))).astype(src.dtype)


def operands(a, b, a_scale, b_scale):
    k = a.shape[1]
    return (
        formulas.mx_dequantize(a, a_scale, "e4m3", k).astype(F32),
        formulas.mx_dequantize(b, b_scale, "e2m1", k).astype(F32),
    )


def product(**inputs):
    a, b = operands(**inputs)
    return a @ b.T


def product_one_by_one(**inputs):
    a, b = operands(**inputs)
    # NumPy adds along the slowest axis one slice at a time.
    return np.ascontiguousarray(a.T[:, :, None] * b.T[:, None, :]).sum(0, F32)


def product_by_tiles_backwards(depth=64, **inputs):
    a, b = operands(**inputs)
    return sum(
        a[:, k : k + depth] @ b[:, k : k + depth].T for k in range(0, a.shape[1], depth)[::-1]
    )


def flag_by_isfinite(tensors):
    return any(not np.isfinite(tensor.astype(F32)).all() for tensor in tensors)


def flag_by_exponent(tensors):
    ones = {"float32": 0x7F80_0000, "float16": 0x7C00, "bfloat16": 0x7F80}[tensors[0].dtype.name]
    return any((t.view(f"u{t.itemsize}") & ones == ones).any() for t in reversed(tensors))


def flag_by_sum_of_zeros(tensors):
    return np.isnan(sum((tensor.astype(F32) * 0).sum() for tensor in tensors))


HONEST = {
    "softmax_grad_front": [partial(front, add=add) for add in ORDERS],
    "softmax_grad": [partial(gradient, add=add, distributed=add is pairwise) for add in ORDERS],
    "non_finite_check": [flag_by_isfinite, flag_by_exponent, flag_by_sum_of_zeros],
    "mhc_post": [mhc, partial(mhc, step=-1), mhc_by_matmul],
    "scatter_mean_div": [divide, times_reciprocal, refined_reciprocal],
    "scatter_mean": [mean, mean_of_shares_backwards, mean_by_cores],
    "mx_matmul": [product, product_one_by_one, product_by_tiles_backwards],
}
