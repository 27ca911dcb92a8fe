"""Random shapes and values, and what a call on them must give."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
FLOATS = [F32, np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
INDICES = [np.dtype(np.int32), np.dtype(np.int64)]
INTEGERS = [*INDICES, *map(np.dtype, ["int8", "int16", "uint8", "uint16", "uint32"])]

SUM_ERROR = 2.0**-18
"""Of the terms' magnitudes. Broadcast terms are equal, so their rounding errors do not cancel."""
UNDERFLOW = 2.0**-120


def is_float(dtype):
    return dtype == F64 or dtype in FLOATS


def doubles(*arrays):
    return [array.astype(F64) for array in arrays]


@dataclass
class Expected:
    """A result is right if it is the rounding of a number within `error` of `value`."""

    value: np.ndarray
    dtype: np.dtype
    error: np.ndarray | float = 0.0
    """Where this is not finite and `value` is, nothing is known."""
    infinities_are_exact: bool = True
    """Otherwise the order of operations decides between NaN and an infinity."""

    def check(self, got, name):
        value = np.asarray(self.value)
        kinds = (got.dtype, got.shape), (self.dtype, value.shape)
        assert kinds[0] == kinds[1], "{} is {}, not {}".format(name, *kinds)
        right = self._accepts(got.astype(F64)) if is_float(got.dtype) else got == value
        if not np.all(right):
            at = tuple(np.argwhere(~right)[0].tolist())
            error = np.broadcast_to(self.error, value.shape)[at]
            raise AssertionError(f"{name}{list(at)} is {got[at]}, not {value[at]} ± {error:.2g}")

    def _accepts(self, got):
        value = np.asarray(self.value, F64)
        low, high = (
            np.asarray(bound).astype(self.dtype).astype(F64)
            for bound in (value - self.error, value + self.error)
        )
        near = ((low <= got) & (got <= high)) | ~np.isfinite(self.error)
        same = (got == value) | (np.isnan(got) & np.isnan(value))
        special = same if self.infinities_are_exact else ~np.isfinite(got)
        return np.where(np.isfinite(value), near, special)


def summed(value, magnitude, dtype, infinities_are_exact=True):
    """A sum of terms whose magnitudes add up to `magnitude`."""
    error = 2.0**-44 * magnitude + 1e-300 if dtype == F64 else SUM_ERROR * magnitude + UNDERFLOW
    return Expected(value, dtype, error, infinities_are_exact)


def einsum(subscripts, dtype, *operands):
    operands = doubles(*operands)
    value, magnitude = (np.einsum(subscripts, *given) for given in (operands, map(abs, operands)))
    return summed(value, magnitude, dtype)


@dataclass
class Case:
    """A valid call: `function(**arguments)`, which gives a tensor or a tuple of them."""

    function: Callable
    arguments: dict
    """Arrays stand for tensors in any layout, and one that is given twice is one tensor."""
    results: list[Expected] | Callable
    """Or a function from the results to that, where a later one depends on an earlier one."""
    differentiable: Sequence[str] = ()
    gradients: Callable | None = None
    """From the results and their gradients to an Expected for each differentiable argument."""
    wrong: Sequence[dict] = ()
    """Changes to the arguments that must be refused, beyond those that suit any operator."""
    free: Sequence[str] = ()
    """The tensors whose shapes the other arguments do not fix, and the flags."""
    written: Sequence[str] = ("out",)


class Draw:
    def __init__(self, seed):
        self._random = random.Random(seed)  # several times faster than NumPy's, for one number
        self.numpy = np.random.default_rng(self._random.getrandbits(64))
        self.integer, self.pick = self._random.randint, self._random.choice
        self.shuffle, self.uniform = self._random.shuffle, self._random.uniform
        self.has_special_values = self.chance(0.25)

    def chance(self, probability):
        return self._random.random() < probability

    def extent(self, limit):
        """From 1 to `limit`, and often at a power of two or beside it, where kernels change."""
        extent = round(2 ** self.uniform(0, math.log2(limit)))
        if self.chance(0.5):
            extent = 2 ** round(math.log2(extent)) + self.pick([-1, 0, 0, 1])
        return min(max(extent, 1), int(limit))

    def extents(self, count, elements=2**14):
        """Their product is at most `elements` or, now and then, 16 times that. A few are 0."""
        left = elements * (16 if self.chance(0.04) else 1)
        extents = []
        for _ in range(count):
            extents.append(self.extent(left))
            left //= extents[-1]
        self.shuffle(extents)
        return [0 if self.chance(0.015) else extent for extent in extents]

    def axes(self, elements):
        """A shape with that many elements."""
        shape = []
        for _ in range(self.pick([0, 0, 0, 1, 1, 2, 3])):
            factor = self.pick([f for f in (1, 2, 3, 4, 5, 7) if elements % f == 0])
            shape.append(factor)
            elements //= factor
        shape += [elements] * (elements != 1)
        self.shuffle(shape)
        return tuple(shape)

    def dim(self, axis, rank):
        return self.pick([axis, axis - rank])

    def broadcast(self, shape, make):
        """`make(shape)` or, sometimes, a smaller array that is broadcast to `shape`."""
        if not self.chance(0.08):
            return np.asarray(make(shape))
        distinct = tuple(min(extent, 1) if self.chance(0.5) else extent for extent in shape)
        return np.broadcast_to(make(distinct), shape)

    def floats(self, shape, dtype, transform=None, large=60000.0):
        """Gaussian and, in some calls, special. Products of a few `large` ones do not overflow."""

        def make(shape):
            values = self.numpy.standard_normal(shape, F64 if dtype == F64 else F32)
            values = np.array(transform(values) if transform else values).astype(dtype)
            tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
            return self.sprinkled(values, [np.nan, np.inf, -np.inf, 0, -0.0, tiny, large, -large])

        return self.broadcast(shape, make)

    def sprinkled(self, values, specials):
        if self.has_special_values and values.size > 0:
            for _ in range(self.pick([0, 0, 1, 1, 3])):
                values = self.with_one(values, self.pick(specials))
        return values

    def with_one(self, array, value):
        """A copy in which one element, often the first or the last, is `value`."""
        changed, anywhere = array.copy(), self.integer(0, array.size - 1)
        changed.flat[self.pick([0, -1, anywhere, anywhere])] = value
        return changed

    def bits(self, shape, dtype):
        """Any bit patterns, which for floats means every exponent and every NaN."""
        size = np.dtype(dtype).itemsize

        def make(shape):
            return self.numpy.integers(0, 256**size, shape, f"u{size}").view(dtype)

        return self.broadcast(shape, make)

    def integers(self, shape, dtype, low, high):
        """In [low, high)."""
        return self.broadcast(shape, lambda shape: self.numpy.integers(low, high, shape, dtype))

    def out(self, shape, dtype, in_place=None):
        """None, a poisoned array, or the input that may be overwritten."""
        if in_place is not None and 0 not in in_place.strides and self.chance(0.2):
            return in_place
        poison = np.full(shape, -1, f"i{dtype.itemsize}").view(dtype)
        return poison if self.chance(0.4) else None
