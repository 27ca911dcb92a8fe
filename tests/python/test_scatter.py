"""`scatter_mean` and `scatter_mean_div` on random inputs, known answers and bad indices."""

import numpy as np
import pytest
import torch
from hypothesis import given

import formulas
import tilewright as tw
from backends import BF16, FLOATS, assert_close, finish, normal, random_shape, seeds


@given(random=seeds)
def test_div_on_random_shapes_strides_and_dtypes(backend, random):
    dtype, rows = FLOATS[random.integers(3)], random_shape(random, [0, 1, 2], 20)
    src = normal(random, rows + random_shape(random, [0, 1, 2], 12), dtype)
    count = random.integers(0, 5, rows).astype(
        random.choice(["float32", "int32", "int64", "uint8"])
    )
    tensors = backend.strided(src, random), backend.strided(count, random)
    got = backend.on_any_threads(
        lambda: tw.scatter_mean_div(*tensors, out=backend.poisoned(src.shape, dtype, random))
    )
    assert_close(got, *formulas.scatter_mean_div(src, count), dtype)
    assert backend.get(tw.scatter_mean_div(*tensors, out=tensors[0])).tobytes() == got.tobytes()


@given(random=seeds)
def test_mean_on_random_shapes_strides_and_dtypes(backend, random):
    dtype, outer = FLOATS[random.integers(3)], random_shape(random, [0, 0, 1, 2], 3)
    length, inner = int(random.choice([0, 1, 30, 500])), random_shape(random, [0, 1, 2], 9)
    src, dim = normal(random, (*outer, length, *inner), dtype), len(outer)
    index_shape = (length,)
    if src.ndim > 1 and random.random() < 0.5:
        index_shape = src.shape[: random.integers(max(dim + 1, 2), src.ndim + 1)]
    segments = int(random.integers(1, 40))
    index = random.integers(0, segments, index_shape).astype(random.choice(["int32", "int64"]))
    tensors = backend.strided(src, random), backend.strided(index, random)
    start = normal(random, (*outer, segments, *inner), dtype)

    got = backend.on_any_threads(lambda: tw.scatter_mean(*tensors, dim, dim_size=segments))
    assert_close(got, *formulas.scatter_mean(src, index, dim, np.zeros_like(start)), dtype)
    got = backend.on_any_threads(
        lambda: tw.scatter_mean(*tensors, dim - src.ndim, backend.strided(start, random))
    )
    assert_close(got, *formulas.scatter_mean(src, index, dim, start), dtype)
    assert tw.scatter_mean(*tensors, dim).shape[dim] == index.max(initial=-1) + 1


@pytest.mark.parametrize(
    ("shape", "index_shape", "dim", "segments"),
    [
        ((200, 4000), (200,), 0, 100),
        ((1024, 99), (1024, 99), 0, 100),
        ((1024, 99), (1024, 99), 1, 100),
        ((200, 1, 3, 5, 1299), (200, 1, 3), 0, 20),
        ((200, 1, 3, 5, 1299), (200, 1, 3), 2, 2),
        ((30_000, 40), (30_000,), 0, 28_000),
    ],
)
def test_mean_matches_scatter_reduce(backend, shape, index_shape, dim, segments):
    random = np.random.default_rng(0)
    src, index = normal(random, shape, np.float32), random.integers(0, segments, index_shape)
    got = backend.get(tw.scatter_mean(backend.put(src), backend.put(index), dim, dim_size=segments))
    full = torch.from_numpy(index).reshape(index_shape + (1,) * (len(shape) - index.ndim))
    want = torch.zeros(got.shape, dtype=torch.float64).scatter_reduce(
        dim, full.expand(shape), torch.from_numpy(src).double(), "mean", include_self=False
    )
    np.testing.assert_allclose(got, want.numpy(), atol=1e-6)


def test_mean_counts_past_what_bfloat16_holds(backend):
    src, index = backend.put([0, 1] * 512, BF16), backend.put([0] * 1024)
    assert backend.list(tw.scatter_mean(src, index)) == [0.5]


def test_out_joins_the_sum_but_not_the_count_and_sets_the_size(backend):
    src, index, out = backend.put([1, 3], "f"), backend.put([0, 0]), backend.put([10, 20], "f")
    assert tw.scatter_mean(src, index, out=out, dim_size=9, deterministic=False) is out
    assert backend.list(out) == [7, 20]


@pytest.mark.parametrize(
    ("index", "dim_size", "message"),
    [
        ([0, -100], None, r"index\[1\] must be in \[0, 1\), got -100"),
        ([-1, -1], None, r"index\[0\] must be in \[0, 0\), got -1"),
        ([3, 0], 3, r"index\[0\] must be in \[0, 3\), got 3"),
        ([0, 2**63 - 1], None, r"index\[1\] must be in \[0, \d+\), got 9223372036854775807"),
    ],
)
def test_a_bad_index_can_be_caught_and_the_next_call_works(backend, index, dim_size, message):
    src = backend.put([1, 2], "f")
    with pytest.raises(IndexError, match=f"^scatter_mean: {message}$"):
        finish(lambda: tw.scatter_mean(src, backend.put(index), dim_size=dim_size))
    assert backend.list(tw.scatter_mean(src, backend.put([1, 1]))) == [0, 1.5]
