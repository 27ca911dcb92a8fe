"""Offsets past 2^31 elements. On the CPU, untouched zero pages keep the memory needed small."""

import numpy as np
import pytest
import torch

import tilewright as tw
from backends import BF16, normal

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _give_gpu_memory_back():
    yield
    torch.cuda.empty_cache()


def ending_in(backend, shape, values, dtype):
    """Zeros, except for the end of the last row."""
    tensor = backend.zeros(shape, dtype)
    tensor.reshape(-1)[-len(values) :] = backend.put(values, dtype)
    return tensor


def test_non_finite_check_reaches_the_last_half(device):
    halves = device.zeros(2**31 + 1, np.float16)
    assert device.list(tw.non_finite_check([halves])) == [0]
    halves[-1] = np.nan
    assert device.list(tw.non_finite_check([halves])) == [1]
    assert device.list(tw.gradient_report([halves]).nan_count) == [1]


def test_mhc_post_reaches_the_last_token(device):
    tokens, last = 131073, normal(np.random.default_rng(0), 4 * 4096, BF16)
    x = ending_in(device, (tokens, 4, 4096), last, BF16)
    h_res = device.broadcast(device.put(np.eye(4), np.float32), (tokens, 4, 4))
    h_out, h_post = device.zeros((tokens, 4096), BF16), device.zeros((tokens, 4), np.float32)
    out = tw.mhc_post(x, h_res, h_out, h_post)
    assert device.get(out[-1]).tobytes() == last.tobytes()
    assert not device.get(out[0]).view(np.uint16).any()


def test_softmax_grad_front_reaches_the_last_row(device):
    y = ending_in(device, (2**19 + 1, 4096), [1, 2], np.float16)
    z = device.get(tw.softmax_grad_front(y, y))
    assert (z[-1], z[:-1].any()) == (5, False)


def test_scatter_mean_reaches_the_last_row(device):
    src = ending_in(device, (12_143_200, 192), [7], BF16)
    index = np.arange(len(src)) % 1000
    index[-1] = 1000
    out = device.get(tw.scatter_mean(src, device.put(index), 0)).astype(np.float32)
    assert (out[1000, -1], np.count_nonzero(out)) == (7, 1)


def test_scatter_max_reaches_the_last_element(device):
    src = ending_in(device, (12_143_200, 192), [7], BF16)
    out, arg = map(device.get, tw.scatter_max(src, device.put(np.arange(len(src)) % 1000), 0))
    assert (out[199, -1], arg[199, -1], np.count_nonzero(out)) == (7, len(src) - 1, 1)


def test_mx_matmul_reaches_the_last_weight(device):
    n, k = 2**17 + 1, 2**15
    data = ending_in(device, (n, k // 2), [0x70], np.uint8)
    scale = device.broadcast(device.put([127] * (k // 32), np.uint8), (n, k // 32))
    b = tw.MXTensor(data, scale, "e2m1")
    out = device.get(tw.mx_matmul(device.put(np.ones(k), np.float32), b))
    assert (out[-1], out[:-1].any()) == (6, False)


# The rest fill gigabytes, which only a GPU does quickly.
def test_softmax_grad_writes_the_last_row(gpu):
    y = ending_in(gpu, (2**19 + 1, 4096), [1, 2], np.float16)
    dx = tw.softmax_grad(y, y).view(-1)
    assert (gpu.list(dx[-2:]), bool(dx[:-2].any())) == ([-4, -6], False)


def test_scatter_mean_div_writes_the_last_row(gpu):
    src = ending_in(gpu, (2**19 + 1, 4096), [6], BF16)
    out = tw.scatter_mean_div(src, ending_in(gpu, len(src), [4], np.int32), out=src).view(-1)
    assert (gpu.list(out[-1]), bool(out[:-1].any())) == (1.5, False)


def test_quantize_and_dequantize_write_the_last_block(gpu):
    t = tw.mx_quantize(ending_in(gpu, (2**19 + 1, 4096), [3, -40], BF16), "e4m3")
    values = tw.mx_dequantize(t, dtype=BF16).view(-1)
    assert (gpu.list(values[-2:]), bool(values[:-2].any())) == ([3, -40], False)


def test_mx_matmul_writes_the_last_output(gpu):
    side = 46_400
    a, b = (
        tw.mx_quantize(ending_in(gpu, (side, 32), [value], np.float32), format)
        for value, format in [(5, "e4m3"), (3, "e2m1")]
    )
    out = tw.mx_matmul(a, b, out=gpu.zeros((side, side), BF16).fill_(np.nan)).view(-1)
    assert (gpu.list(out[-1]), bool(out[:-1].any())) == (15, False)
