"""NumPy results start at a cache line, and are ordinary arrays."""

import pickle
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from backends import BF16


def copy_of(values):
    return tw.gather_coo(values, np.arange(len(values)))


@pytest.mark.parametrize("dtype", [np.uint8, BF16, np.float64])
def test_a_result_of_any_size_is_aligned_and_ordinary(dtype):
    given = [(np.arange(size) % 100).astype(dtype) for size in (*range(140), 1000, 300_000)]
    results = [copy_of(values) for values in given]  # They coexist, so their addresses differ.
    for values, result in zip(given, results, strict=True):
        assert result.ctypes.data % 64 == 0
        assert type(result) is np.ndarray
        assert result.flags.owndata
        assert result.flags.writeable
        assert np.array_equal(pickle.loads(pickle.dumps(result)), values)


def test_a_result_can_be_resized():
    result = copy_of(np.arange(5.0))
    result.resize(100_000, refcheck=False)
    assert result.tolist() == [0, 1, 2, 3, 4] + [0] * 99_995
    result.resize(2, refcheck=False)
    assert result.tolist() == [0, 1]


def test_a_result_is_freed():
    values = np.ones(1_000_000)
    tracemalloc.start()
    try:
        copy_of(values)
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert now < values.nbytes / 10 < peak


def test_numpy_gets_its_own_allocator_back_even_after_a_failure():
    with pytest.raises(MemoryError, match="scatter_sum: no memory for a float64 result"):
        tw.scatter_sum(np.ones(1), np.zeros(1, np.int64), dim_size=2**55)
    assert any(array.ctypes.data % 64 for array in [np.empty(size) for size in range(1, 200)])
