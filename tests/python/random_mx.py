"""Random MXTensors of every format, with the values that they stand for."""

import numpy as np

import formulas
import tilewright as tw
from backends import normal

FORMATS = [*formulas.ELEMENTS, "nvfp4"]


def length_for(k, *formats):
    """`k`, or the next length that all these formats allow."""
    return k + -k % 16 if "nvfp4" in formats else k


def broadcasting_shape(random, rows):
    """Any shape that broadcasts to `rows`."""
    last = rows[random.integers(len(rows) + 1) :]
    return tuple(extent if random.random() < 0.7 else 1 for extent in last)


def random_mx(backend, random, shape, format, spread=1.0):
    """In any layout, with a tensor scale of any shape. The values are float64, near `spread`."""
    x, k = spread * normal(random, shape, "f"), shape[-1]
    if format == "nvfp4":
        data, scale, usual = formulas.nvfp4_quantize(x)
        factors = random.uniform(0.25, 1, broadcasting_shape(random, shape[:-1]))
        factors = np.asarray(usual.max(initial=0) * factors, "f")
        values = formulas.nvfp4_dequantize(data, scale, factors)
        tensor_scale = backend.strided(factors, random) if factors.ndim else backend.put(factors)
    else:
        data, scale = formulas.mx_quantize(x, format, "floor")
        values, tensor_scale = formulas.mx_dequantize(data, scale, format, k), None
    parts = (backend.strided(part, random) for part in (data, scale))
    return tw.MXTensor(*parts, str(format), k=k, tensor_scale=tensor_scale), values


def scales_far_apart(backend, random, shape, format):
    """4-bit weights whose blocks differ in size by up to 2^40, or by all that e4m3 allows."""
    *rows, k = shape
    data = random.integers(0, 256, (*rows, k // 2), np.uint8)
    if format == "nvfp4":
        scale, tensor_scale = random.integers(1, 0x7F, (*rows, k // 16), np.uint8), np.float32(0.3)
        values = formulas.nvfp4_dequantize(data, scale, tensor_scale)
    else:
        scale, tensor_scale = random.integers(107, 148, (*rows, -(-k // 32)), np.uint8), None
        values = formulas.mx_dequantize(data, scale, format, k)
    parts = backend.put(data), backend.put(scale)
    return tw.MXTensor(*parts, format, tensor_scale=tensor_scale), values
