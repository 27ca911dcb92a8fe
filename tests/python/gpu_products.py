"""The shapes and random operands of the GPU's matrix product tests.

test_cuda_shapes.py checks that the shapes reach every tile and split.
"""

import numpy as np
import torch

import formulas
import tilewright as tw

# Full-size products: each M in ROWS meets each (N, K) in WEIGHTS.
ROWS = [1, 8, 9, 16, 17, 33, 64, 65, 129, 255, 513, 1024]
WEIGHTS = [(8192, 8192), (5760, 2880), (301, 4096), (1023, 8192), (40001, 1184), (17001, 288)]
# Products (M, N, K) that are small enough for compute-sanitizer.
MATMUL_SHAPES = [
    (1, 65, 96),
    (9, 65, 544),
    (1, 17001, 96),
    (1, 8500, 288),
    (17, 17001, 96),
    (17, 56815, 96),
    (33, 301, 1184),
    (513, 65, 544),
    (513, 301, 96),
    (1024, 301, 288),
    (65, 8500, 1184),  # more stages than the ring holds
    (1024, 4097, 96),
]


class Operands:
    """Random tensors on the GPU."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.generator = torch.Generator(gpu.name).manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.gpu.name)

    def bytes(self, shape, low=0, high=255):
        options = {"generator": self.generator, "device": self.gpu.name, "dtype": torch.uint8}
        return torch.randint(low, high + 1, shape, **options)

    def weights(self, n, k, scales=(118, 122)):
        return tw.MXTensor(self.bytes((n, k // 2)), self.bytes((n, k // 32), *scales), "e2m1")

    def nvfp4(self, rows, k, tensor_scale, scales=(0x30, 0x48)):
        data, scale = self.bytes((*rows, k // 2)), self.bytes((*rows, k // 16), *scales)
        return tw.MXTensor(data, scale, "nvfp4", tensor_scale=tensor_scale)

    def activations(self, m, k, scales=(119, 122), whole=False):
        values = self.bytes((m, k), 0, 16) - 8.0 if whole else self.normal(m, k) * 100
        data = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        return tw.MXTensor(data, self.bytes((m, k // 32), *scales), "e4m3")

    def values(self, t):
        if not isinstance(t, tw.MXTensor):
            return t.double()
        element = "e2m1" if t.format == "nvfp4" else t.format
        codes, one = np.arange(256, dtype=np.uint8)[:, None], np.full((256, 1), 127, np.uint8)
        byte_values = formulas.mx_dequantize(codes, one, element, 2 if element == "e2m1" else 1)
        blocks = self.gpu.put(byte_values)[t.data.long()].reshape(*t.scale.shape, -1)
        if t.format == "nvfp4":
            factors = formulas.mx_dequantize(codes, one, "e4m3", 1)[:, 0]
            blocks *= t.tensor_scale.double()[..., None, None]
        else:
            factors = np.append(2.0 ** np.arange(-127, 128), np.nan)
        return (blocks * self.gpu.put(factors)[t.scale.long(), None]).reshape(t.shape)
