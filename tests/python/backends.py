"""Tests describe their data in NumPy; a Backend hands it to tilewright as its kind of tensor."""

import ml_dtypes
import numpy as np
import torch
from hypothesis import strategies

import tilewright as tw
from tilewright import _core
from tilewright.bench.timers import capturing

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float16), BF16]
SUM_ERROR = 2.0**-21
seeds = strategies.integers(0, 2**32 - 1).map(np.random.default_rng)

GPUS = _core.gpu_info()["gpus"] if torch.version.cuda else []
TIERS = GPUS[0]["tiers"] if GPUS else []


class Backend:
    """`name` is "numpy" or a PyTorch device."""

    def __init__(self, name):
        self.name = name
        self.is_gpu = name.startswith("cuda")
        self.options = ["--device", name if self.is_gpu else "cpu"]  # for the command line

    def put(self, array, dtype=None):
        array = np.asarray(array, dtype)
        if self.name == "numpy":
            return array.copy()
        bits = torch.from_numpy(array.copy().view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(self.name)

    def get(self, tensor):
        if self.name == "numpy":
            assert type(tensor) is np.ndarray
            return tensor
        assert tensor.device == torch.device(self.name)
        bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy()
        return bits.view(str(tensor.dtype).removeprefix("torch."))

    def zeros(self, shape, dtype):
        if self.name == "numpy":
            return np.zeros(shape, dtype)
        return torch.zeros(shape, dtype=getattr(torch, np.dtype(dtype).name), device=self.name)

    def list(self, tensor):
        return self.get(tensor).astype(np.float64).tolist()

    def broadcast(self, tensor, shape):
        return np.broadcast_to(tensor, shape) if self.name == "numpy" else tensor.expand(shape)

    def strided(self, array, random):
        """The same values, perhaps transposed in memory and with 0xFF bytes between them."""
        order = random.permutation(array.ndim) if random.random() < 0.3 else np.arange(array.ndim)
        steps = random.choice([1, 1, 1, 2] + [-1] * (self.name == "numpy"), array.ndim)
        sizes = [array.shape[axis] for axis in order]
        padded = [
            size * abs(step) + random.integers(2) for size, step in zip(sizes, steps, strict=True)
        ]
        window = (..., *(slice(None, None, int(step)) for step in steps))
        crop = (..., *(slice(size) for size in sizes))
        storage = np.full(padded, -1, f"i{array.itemsize}").view(array.dtype)
        storage[window][crop] = array.transpose(order)
        view, back = self.put(storage)[window][crop], np.argsort(order).tolist()
        return view.transpose(back) if self.name == "numpy" else view.permute(back)

    def poisoned(self, shape, dtype, random):
        return self.strided(np.full(shape, np.nan, dtype), random)

    def on_any_threads(self, call):
        """The result of `call`, which must have the same bits on 1, 2 and 7 threads.

        To a GPU those are just three repeats.
        """
        results = []
        threshold = _core.set_bytes_per_worker(1)
        try:
            for threads in (1, 2, 7):
                tw.set_num_threads(threads)
                results.append(self.get(call()))
        finally:
            _core.set_bytes_per_worker(threshold)
        assert len({result.tobytes() for result in results}) == 1
        return results[0]


def product_error(k):
    """`SUM_ERROR` for tensor cores. They truncate after each 16 terms, so errors do not cancel."""
    return (k / 16 + 16) * 2.0**-23


def finish(call):
    """A GPU reports a bad index only when it is waited for."""
    call()
    tw.synchronize()


def capture(call):
    """Capturing fails if `call` waits for the GPU, or takes memory from CUDA itself."""
    call()
    with capturing(torch) as graph:
        result = call()
    return graph, result


def random_shape(random, ranks, largest=6):
    rank = random.choice(ranks)
    return tuple(int(random.integers(random.random() > 0.03, largest + 1)) for _ in range(rank))


def normal(random, shape, dtype):
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def assert_close(got, want, magnitude, dtype, error=SUM_ERROR):
    """Within one rounding of a float32 sum whose terms' magnitudes add up to `magnitude`."""
    assert (got.dtype, got.shape) == (dtype, np.shape(want))
    info = ml_dtypes.finfo(dtype)
    allowed = (
        error * magnitude + float(info.eps) / 2 * np.abs(want) + float(info.smallest_subnormal)
    )
    assert np.all(np.abs(got.astype(np.float64) - want) <= allowed)
