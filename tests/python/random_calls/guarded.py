"""Arrays that begin or end at a page whose touch kills the process."""

import ctypes
import mmap
from collections import defaultdict

import numpy as np

PAGE = mmap.PAGESIZE
POISON = 0xFF  # NaN as any float and as an MX scale, and -1 as an index

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_idle = defaultdict(list)  # by size, since mapping a region costs more than most calls


def _fenced_region(size):
    """`size` bytes, with a guard page before and after them."""
    if _idle[size]:
        return _idle[size].pop()
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
    for guard in (pages[:PAGE], pages[-PAGE:]):
        if _mprotect(guard.ctypes.data, PAGE, 0) != 0:
            raise OSError(ctypes.get_errno(), "mprotect")
    return pages[PAGE:-PAGE]


def dense_strides(shape):
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return strides


class Buffer:
    """`array`, whose strides count elements, `slack` bytes from a guard page.

    Its gaps, and up to a page on either side, hold poison.
    """

    def __init__(self, shape, dtype, strides, at_end, slack=0):
        itemsize = np.dtype(dtype).itemsize
        strides = [stride * itemsize for stride in strides]
        reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        span = 0 if 0 in shape else sum(map(abs, reaches)) + itemsize
        first = 0 if 0 in shape else -sum(reach for reach in reaches if reach < 0)

        self._region = _fenced_region(max(PAGE, 1 << (span + slack).bit_length()))
        start = len(self._region) - span - slack if at_end else slack
        self._window = self._region[max(start - PAGE, 0) : start + span + PAGE]
        self._window[:] = POISON
        self.array = np.ndarray(shape, dtype, self._region, start + first, strides)
        self.remember()

    def remember(self):
        self._before = self._window.tobytes()

    def is_unchanged(self):
        return self._window.tobytes() == self._before

    def is_unchanged_around(self):
        """Whether only the array's own elements have been written."""
        window = self._window.copy()
        before = np.frombuffer(self._before, np.uint8)
        offset = self.array.ctypes.data - self._window.ctypes.data
        layout = offset, self.array.strides
        if self.array.size > 0:
            bits = f"V{self.array.itemsize}"
            now, then = (np.ndarray(self.array.shape, bits, b, *layout) for b in (window, before))
            now[...] = then
        return window.tobytes() == self._before

    def release(self):
        """The memory then serves other buffers."""
        _idle[len(self._region)].append(self._region)
