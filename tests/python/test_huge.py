"""Offsets past 2^31 elements. Untouched zero pages keep the memory that these need small."""

import numpy as np
import pytest

import tilewright as tw
from backends import BF16

pytestmark = pytest.mark.slow


def test_non_finite_check_reaches_the_last_half():
    halves = np.zeros(2**31 + 1, np.float16)
    assert tw.non_finite_check([halves]).tolist() == [0]
    halves[-1] = np.nan
    assert tw.non_finite_check([halves]).tolist() == [1]


def test_mhc_post_reaches_the_last_token():
    tokens, random = 131073, np.random.default_rng(0)
    x = np.zeros((tokens, 4, 4096), BF16)
    x[-1] = random.standard_normal((4, 4096))
    h_res = np.broadcast_to(np.eye(4, dtype=np.float32), (tokens, 4, 4))
    out = tw.mhc_post(x, h_res, np.zeros((tokens, 4096), BF16), np.zeros((tokens, 4), np.float32))
    assert out[-1].tobytes() == x[-1].tobytes()
    assert not out[0].view(np.uint16).any()


def test_softmax_grad_front_reaches_the_last_row():
    y = np.zeros((2**19 + 1, 4096), np.float16)
    y[-1, -2:] = 1, 2
    z = tw.softmax_grad_front(y, y)
    assert (z[-1], z[:-1].any()) == (5, False)


def test_scatter_mean_reaches_the_last_row():
    src = np.zeros((12_143_200, 192), BF16)
    src[-1, -1] = 7
    index = np.arange(len(src)) % 1000
    index[-1] = 1000
    out = tw.scatter_mean(src, index, 0).astype(np.float32)
    assert (out[1000, -1], np.count_nonzero(out)) == (7, 1)


def test_mx_matmul_reaches_the_last_weight():
    n, k = 2**17 + 1, 2**15
    data = np.zeros((n, k // 2), np.uint8)
    data[-1, -1] = 0x70
    scale = np.broadcast_to(np.full(k // 32, 127, np.uint8), (n, k // 32))
    out = tw.mx_matmul(np.ones(k, np.float32), tw.MXTensor(data, scale, "e2m1"))
    assert (out[-1], out[:-1].any()) == (6, False)
