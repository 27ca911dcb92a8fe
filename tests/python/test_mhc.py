"""`mhc_post` on random inputs and a known answer."""

import numpy as np
import pytest
from hypothesis import given

import formulas
import tilewright as tw
from backends import FLOATS, assert_close, normal, random_shape, seeds


@given(random=seeds)
def test_random_shapes_strides_and_dtypes(backend, random):
    dtype, tokens = FLOATS[random.integers(3)], random_shape(random, [0, 1, 2], 4)
    n, width = int(random.choice([1, 2, 4, 4, 6, 8, 11])), int(random.choice([1, 9, 64, 777]))
    arrays = [
        normal(random, (*tokens, n, width), dtype),
        normal(random, (*tokens, n, n), np.float32) if random.random() < 0.8 else None,
        normal(random, (*tokens, width), dtype),
        normal(random, (*tokens, n), np.float32),
    ]
    x, *rest = (None if array is None else backend.strided(array, random) for array in arrays)
    got = backend.on_any_threads(
        lambda: tw.mhc_post(x, *rest, out=backend.poisoned(x.shape, dtype, random))
    )
    assert_close(got, *formulas.mhc_post(*arrays), dtype)
    assert backend.get(tw.mhc_post(x, *rest)).tobytes() == got.tobytes()
    assert tw.mhc_post(x, *rest, out=x) is x
    assert backend.get(x).tobytes() == got.tobytes()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_h_res_is_applied_transposed(backend, dtype):
    x = backend.put([[[1], [2], [3], [4]]], dtype)
    h_res = backend.put([np.roll(np.eye(4), 1, axis=1)], np.float32)
    out = tw.mhc_post(x, h_res, backend.put([[5]], dtype), backend.put([[0] * 4], np.float32))
    assert backend.list(out) == [[[4], [1], [2], [3]]]
