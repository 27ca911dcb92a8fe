"""The operators in float64 NumPy, written apart from the C++ references.

Those that sum return the result and the sum of its terms' magnitudes.
"""

import ml_dtypes
import numpy as np

ELEMENTS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def _doubles(*arrays):
    return [array.astype(np.float64) for array in arrays]


def softmax_grad_front(dy, y, dim=-1):
    dy, y = _doubles(dy, y)
    return (dy * y).sum(dim), np.abs(dy * y).sum(dim)


def softmax_grad(dy, y, dim=-1):
    z, magnitude = (np.expand_dims(part, dim) for part in softmax_grad_front(dy, y, dim))
    dy, y = _doubles(dy, y)
    return y * (dy - z), np.abs(y) * (np.abs(dy) + magnitude)


def mhc_post(x, h_res, h_out, h_post):
    def mix(x, h_res, h_out, h_post):
        return h_post[..., None] * h_out[..., None, :] + np.einsum("...ji,...jd->...id", h_res, x)

    inputs = _doubles(x, np.eye(x.shape[-2]) if h_res is None else h_res, h_out, h_post)
    return mix(*inputs), mix(*map(np.abs, inputs))


def scatter_mean_div(src, count):
    src, count = _doubles(src, count)
    divisor = np.where(count == 0, 1, count).reshape(count.shape + (1,) * (src.ndim - count.ndim))
    return src / divisor, np.abs(src / divisor)


def scatter_mean(src, index, dim, start):
    src, total = _doubles(src, start)
    dim %= src.ndim
    leading = (1,) * dim if index.ndim == 1 else ()
    trailing = (1,) * (src.ndim - index.ndim - len(leading))
    targets = list(np.indices(src.shape))
    targets[dim] = np.broadcast_to(index.reshape(leading + index.shape + trailing), src.shape)
    magnitude, count = np.abs(total), np.zeros(total.shape)
    for sums, terms in [(total, src), (magnitude, np.abs(src)), (count, 1)]:
        np.add.at(sums, tuple(targets), terms)
    return total / np.maximum(count, 1), magnitude / np.maximum(count, 1)


def mx_quantize(x, format, rounding):
    """Of finite values."""
    emax, rceil, even = {
        "e4m3": (8, 1.75, 1.9375),
        "e5m2": (15, 1.75, 1.875),
        "e2m1": (2, 1.5, 1.75),
    }[format]
    *rows, k = x.shape
    padded = np.pad(x.astype(np.float64), [(0, 0)] * len(rows) + [(0, -k % 32)])
    blocks = padded.reshape(*rows, padded.shape[-1] // 32, 32)
    fraction, exponent = np.frexp(np.abs(blocks).max(-1))
    f, e = 2 * fraction, exponent - 1
    up = {"floor": 0, "ceil": f > 1, "rceil": f > rceil, "even": f >= even}[rounding]
    scale = np.where(f == 0, 0, np.clip(e - emax + 127 + up, 0, 254))
    top = float(ml_dtypes.finfo(ELEMENTS[format]).max)
    scaled = np.clip(np.ldexp(blocks, 127 - scale[..., None]), -top, top).reshape(padded.shape)
    codes = scaled.astype(np.float32).astype(ELEMENTS[format]).view(np.uint8)
    if format == "e2m1":
        return (codes[..., ::2] | codes[..., 1::2] << 4)[..., : (k + 1) // 2], scale.astype(
            np.uint8
        )
    return codes[..., :k], scale.astype(np.uint8)


def mx_dequantize(data, scale, format, k):
    if format == "e2m1":
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    scales = np.repeat(scale.view(ml_dtypes.float8_e8m0fnu).astype(np.float64), 32, -1)
    return data[..., :k].view(ELEMENTS[format]).astype(np.float64) * scales[..., :k]


def matmul(a, b, bias=0):
    a, b, bias = _doubles(a, b, np.asarray(bias))
    return a @ b.T + bias, np.abs(a) @ np.abs(b).T + np.abs(bias)
