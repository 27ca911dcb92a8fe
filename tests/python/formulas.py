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


def _nvfp4_matrix(x):
    """compressed-tensors' rule, for [blocks, 16]. Its own tensor scale is a divisor."""

    def in_dtype(value):
        return np.float32(value).astype(dtype).astype(np.float32)

    dtype, x = x.dtype, x.astype(np.float32)
    largest, divisor = np.abs(x).max(initial=0), np.float32(1)
    if largest > 0:
        divisor = in_dtype(in_dtype(1 / largest) * 2688)
        if not np.isfinite([divisor, in_dtype(2688 / divisor)]).all():  # the dtype is too narrow
            dtype = np.float32
            least = np.float32(2688 * float.fromhex("0x1.00002p-128"))
            divisor = np.clip(1 / largest * 2688, least, np.float32(2.0**126))
    scale = np.minimum(divisor * in_dtype(np.abs(x).max(1) / 6), 448).astype(ELEMENTS["e4m3"])
    scale[scale == 0] = 0.125
    quotients = x / (scale.astype(np.float32) / divisor)[:, None] + np.float32(0)  # drops -0's sign
    codes = np.clip(quotients, -6, 6).astype(ELEMENTS["e2m1"]).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scale.view(np.uint8), 1 / divisor


def nvfp4_quantize(x):
    """Of finite values: the data, the block scales, and a tensor scale for each matrix."""
    *rows, k = x.shape
    data, scale = (np.empty((*rows, k // count), np.uint8) for count in (2, 16))
    tensor_scale = np.empty((*rows[:-1], 1) if rows else (), np.float32)
    for at in np.ndindex(*rows[:-1]):
        with np.errstate(over="ignore", divide="ignore"):
            data[at].flat, scale[at].flat, tensor_scale[at] = _nvfp4_matrix(x[at].reshape(-1, 16))
    return data, scale, tensor_scale


def nvfp4_dequantize(data, scale, tensor_scale):
    k = 2 * data.shape[-1]
    codes = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], k)
    scales = np.repeat(scale.view(ELEMENTS["e4m3"]).astype(np.float64), 16, -1)[..., :k]
    factors = np.asarray(tensor_scale, np.float64)[..., None]
    return codes.view(ELEMENTS["e2m1"]).astype(np.float64) * scales * factors


def fast_moves(a, weight_format):
    """How far precision="fast" may move each activation on a CPU."""
    block = {"e2m1": 32, "nvfp4": 16}.get(weight_format)
    *rows, k = a.shape
    if block is None:
        return np.zeros(a.shape)
    padded = np.pad(np.abs(a.astype(np.float64)), [(0, 0)] * len(rows) + [(0, -k % block)])
    largest = padded.reshape(*rows, padded.shape[-1] // block, block).max(-1)
    return np.repeat(largest, block, -1)[..., :k] / 254


def matmul(a, b, bias=0):
    a, b, bias = _doubles(a, b, np.asarray(bias))
    return a @ b.T + bias, np.abs(a) @ np.abs(b).T + np.abs(bias)
