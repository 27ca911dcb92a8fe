"""All the memory of one call: its arguments, and what the extension allocates."""

from contextlib import contextmanager

import numpy as np
import torch

from random_calls.guarded import Buffer, dense_strides
from tilewright import _core

SCRATCH_ALIGNMENT = 64


def to_torch(array):
    bits = array if array.dtype.kind == "c" else array.view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    """A copy."""
    if isinstance(tensor, np.ndarray):
        return tensor.copy()
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
    return bits.copy().view(str(tensor.dtype).removeprefix("torch."))


class Memory:
    def __init__(self, draw, for_torch):
        self._draw = draw
        self._for_torch = for_torch
        self._arguments = {}
        self._allocated = []
        self._allocations_left = None
        self.was_refused = False

    def place(self, name, values):
        """A tensor of these values in any layout. An axis that is broadcast stays so."""
        draw = self._draw
        is_odd = not self._for_torch and draw.chance(0.15)  # PyTorch aligns its elements
        slack = draw.integer(1, 3) if is_odd else 0
        buffer = Buffer(values.shape, values.dtype, self._strides(values), draw.chance(0.6), slack)
        buffer.array[...] = values
        buffer.remember()
        self._arguments[name] = buffer
        return to_torch(buffer.array) if self._for_torch else buffer.array

    def _strides(self, values):
        draw = self._draw
        order = list(reversed(range(values.ndim)))
        style = draw.pick(["dense"] * 3 + ["gaps between rows"] * 2 + ["any"] * 2)
        if style == "any" and draw.chance(0.5):
            draw.shuffle(order)
        steps = [1, 1, 1, 2] if self._for_torch else [1, 1, 1, 2, -1]
        strides, pitch = [0] * values.ndim, 1
        for axis in order:
            extent = values.shape[axis]
            if extent > 1 and values.size > 0 and values.strides[axis] == 0:
                continue
            stays_dense = style == "dense" or (style != "any" and axis == order[0])
            step = 1 if stays_dense else draw.pick(steps)
            strides[axis] = pitch * step
            if extent > 1:
                pitch = pitch * extent * abs(step) + (style != "dense") * draw.pick([0, 0, 1, 16])
        return strides

    @contextmanager
    def serving(self, allocations=None):
        """Provides results and scratch memory, and runs out after so many allocations."""
        self._allocations_left = allocations
        _core.allocate_with(self._empty)
        try:
            yield
        finally:
            _core.allocate_with(None)

    def _empty(self, op, like, shape, dtype):
        if len(self._allocated) == self._allocations_left:
            self.was_refused = True
            raise MemoryError(f"{op}: refused")
        at_end = self._draw.chance(0.6)
        slack = -shape[0] % SCRATCH_ALIGNMENT if op == "scratch" and at_end else 0
        self._allocated.append(Buffer(shape, dtype, dense_strides(shape), at_end, slack))
        array = self._allocated[-1].array
        return array if like is None else to_torch(array)

    def check(self, written):
        """Nothing has changed but new tensors, and the elements of the arguments in `written`."""
        for name, buffer in self._arguments.items():
            intact = buffer.is_unchanged_around() if name in written else buffer.is_unchanged()
            assert intact, f"a stray write in or near {name}"
        for buffer in self._allocated:
            assert buffer.is_unchanged_around(), f"a stray write near a new {buffer.array.shape}"

    def release(self):
        for buffer in [*self._arguments.values(), *self._allocated]:
            buffer.release()
