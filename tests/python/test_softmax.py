"""The gradient of softmax, compared with autograd and known answers."""

import numpy as np
import pytest
import torch
from hypothesis import given

import formulas
import tilewright as tw
from backends import FLOATS, assert_close, normal, random_shape, seeds


@given(random=seeds)
def test_random_shapes_strides_and_dtypes(backend, random):
    dtype = FLOATS[random.integers(3)]
    shape = (*random_shape(random, [0, 1, 2]), int(random.choice([1, 7, 64, 333, 5000])))
    dim = int(random.integers(-len(shape), len(shape))) if random.random() < 0.5 else -1
    arrays = normal(random, shape, dtype), normal(random, shape, dtype)
    dy, y = (backend.strided(array, random) for array in arrays)

    z = backend.on_any_threads(lambda: tw.softmax_grad_front(dy, y, dim=dim))
    assert_close(z, *formulas.softmax_grad_front(*arrays, dim), np.float32)
    dx = backend.on_any_threads(
        lambda: tw.softmax_grad(dy, y, dim=dim, out=backend.poisoned(shape, dtype, random))
    )
    assert_close(dx, *formulas.softmax_grad(*arrays, dim), dtype)
    assert tw.softmax_grad(dy, y, dim=dim, out=dy) is dy
    assert backend.get(dy).tobytes() == dx.tobytes()


def test_it_is_what_autograd_computes():
    logits = torch.randn(5, 40, 33, generator=torch.Generator().manual_seed(0), requires_grad=True)
    dy = logits.detach().flip(0)
    for dim in range(3):
        y = logits.softmax(dim)
        (want,) = torch.autograd.grad(y, logits, dy)
        torch.testing.assert_close(tw.softmax_grad(dy, y.detach(), dim=dim), want)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
class TestKnownAnswers:
    def test_pair_alone_and_as_slices(self, backend, dtype):
        wide_dy = backend.put([[np.nan, 1, 3, np.nan]], dtype)
        wide_y = backend.put([[0.25, np.nan, 0.75, np.nan]], dtype)
        for dy, y in [
            (backend.put([[1, 3]], dtype), backend.put([[0.25, 0.75]], dtype)),
            (wide_dy[:, 1:3], wide_y[:, ::2]),
        ]:
            assert backend.list(tw.softmax_grad_front(dy, y)) == [2.5]
            assert backend.list(tw.softmax_grad(dy, y)) == [[-0.375, 0.375]]
            assert backend.list(dy) == [[1, 3]]

    def test_gradient_of_a_sum_has_stride_zero(self, backend, dtype):
        dy, y = backend.broadcast(backend.put([1], dtype), (2,)), backend.put([0.25, 0.75], dtype)
        assert backend.list(tw.softmax_grad_front(dy, y)) == 1
        assert backend.list(tw.softmax_grad(dy, y)) == [0, 0]

    def test_pair_after_65535_zeros(self, backend, dtype):
        dy, y = (backend.put([0] * 65535 + pair, dtype) for pair in ([1, 3], [0.25, 0.75]))
        assert backend.list(tw.softmax_grad_front(dy, y)) == 2.5
        assert backend.list(tw.softmax_grad(dy, y)) == [0] * 65535 + [-0.375, 0.375]

    def test_pair_after_65535_rows_of_zeros(self, backend, dtype):
        dy, y = (backend.put([[0, 0]] * 65535 + [pair], dtype) for pair in ([1, 3], [0.25, 0.75]))
        assert backend.list(tw.softmax_grad_front(dy, y))[-2:] == [0, 2.5]
        assert backend.list(tw.softmax_grad(dy, y))[-2:] == [[0, 0], [-0.375, 0.375]]

    def test_pair_along_a_middle_axis(self, backend, dtype):
        dy, y = backend.put([[[1], [3]]], dtype), backend.put([[[0.25], [0.75]]], dtype)
        assert backend.list(tw.softmax_grad_front(dy, y, dim=1)) == [[2.5]]
        assert backend.list(tw.softmax_grad(dy, y, dim=1)) == [[[-0.375], [0.375]]]
