"""`non_finite_check` on random lists, known answers and bad arguments."""

import numpy as np
import pytest
import torch
from hypothesis import given

import tilewright as tw
from backends import BF16, FLOATS, normal, random_shape, seeds


@given(random=seeds)
def test_random_lists(backend, random):
    dtypes = [*FLOATS, np.float64]
    arrays = [
        normal(random, random_shape(random, [0, 1, 2, 3], 20), dtypes[random.integers(4)])
        for _ in range(random.integers(1, 6))
    ]
    victim = arrays[random.integers(len(arrays))]
    if victim.size and random.random() < 0.5:
        victim.flat[random.integers(victim.size)] = random.choice([np.nan, np.inf, -np.inf])
    want = not all(np.isfinite(array.astype(np.float64)).all() for array in arrays)
    tensors = [backend.strided(array, random) for array in arrays]
    flag = backend.on_any_threads(lambda: tw.non_finite_check(tensors))
    assert (flag.dtype, flag.tolist()) == (np.float32, [float(want)])


@pytest.mark.parametrize(
    ("tensors", "dtype", "flag"),
    [
        ([[1, np.inf]], BF16, 1),
        ([[1e20] * 100], np.float32, 0),
        ([[1], [2, np.nan], [np.inf]], np.float32, 1),
        ([[], [1]], np.float16, 0),
        ([[1]] * 5000 + [[np.nan]], np.float32, 1),
    ],
)
def test_known_answers(backend, tensors, dtype, flag):
    assert backend.list(tw.non_finite_check([backend.put(t, dtype) for t in tensors])) == [flag]


def test_takes_any_iterable_a_lone_tensor_and_parameters():
    bad = np.array([[1, np.nan]], np.float32)
    assert tw.non_finite_check([]).tolist() == [0]
    assert tw.non_finite_check(row for row in bad).tolist() == [1]
    assert tw.non_finite_check(bad).tolist() == [1]
    assert tw.non_finite_check([np.float32("inf")]).tolist() == [1]
    assert tw.non_finite_check(torch.nn.Linear(3, 3).parameters()).tolist() == [0]


@given(random=seeds)
def test_long_lists_of_pytorch_tensors(random):
    """Their first tensors are scanned while the views of the others are being taken."""
    sizes = random.integers(0, 300, random.integers(500, 1500))
    tensors = list(torch.ones(sizes.sum()).split(sizes.tolist()))
    odd_ones = [torch.ones(40, 2)[:, 0], torch.ones(50_000), np.ones(3), torch.ones(9).half()]
    for odd in odd_ones[: random.integers(5)]:
        tensors.insert(random.integers(len(tensors)), odd)
    assert tw.non_finite_check(tensors).tolist() == [0]
    filled = [tensor for tensor in tensors if len(tensor)]
    for victim in (filled[0], filled[random.integers(len(filled))], filled[-1]):
        position = random.integers(len(victim))
        victim[position] = np.nan
        assert tw.non_finite_check(tensors).tolist() == [1]
        victim[position] = 1


def test_a_bad_tensor_late_in_a_long_list_is_named_even_after_a_nan():
    tensors = [torch.full((9,), torch.nan) for _ in range(2000)]
    tensors[1500] = torch.ones(9, dtype=torch.int32)
    with pytest.raises(TypeError, match=r"tensors\[1500\] must have dtype"):
        tw.non_finite_check(tensors)
