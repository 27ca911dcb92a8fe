"""Offsets past 2^31 elements. On the CPU, untouched zero pages keep the memory needed small."""

import numpy as np
import pytest
import torch

import tilewright as tw
from backends import BF16, normal
from mhc_formulas import assert_near
from random_calls.memory import to_torch
from tilewright._experts import mx_experts

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _give_gpu_memory_back():
    yield
    torch.cuda.empty_cache()


def ending_in(backend, shape, values, dtype):
    """Zeros, except for the end of the last row."""
    if backend.name == "cpu":  # torch.zeros would touch every page
        tensor = to_torch(np.zeros(shape, dtype))
    else:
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


def test_mhc_pre_and_its_backward_reach_the_last_token(on):
    """A head takes the same paths through the streams, for a sixth of the arithmetic."""
    random = np.random.default_rng(0)
    streams, grad = normal(random, 4 * 4096, BF16), normal(random, 4096, BF16)
    parameters = [normal(random, shape, np.float32) / 128 for shape in [(4, 4 * 4096), 1, 4]]

    def last_token(tokens):
        leaves = [ending_in(on, (tokens, 4, 4096), streams, BF16), *map(on.put, parameters)]
        h_in = tw.mhc_pre(*(leaf.requires_grad_() for leaf in leaves))
        to_x, *rest = torch.autograd.grad(h_in, leaves, ending_in(on, h_in.shape, grad, BF16))
        assert (h_in[0].count_nonzero(), to_x[0].count_nonzero()) == (0, 0)
        return [h_in[-1].detach().clone(), to_x[-1].clone(), *rest]

    for got, want in zip(last_token(131073), last_token(2), strict=True):
        assert want.any()
        assert_near(got, want, 1e-4)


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


def test_aggregate_reaches_the_last_source(device):
    x = ending_in(device, (2**17 + 1, 2**14), [7], BF16)
    source, target = (device.put(ends, np.int32) for ends in ([0, 2**17], [0, 1]))
    out = device.get(tw.aggregate(x, tw.Graph(source, target, len(x), 2))).astype(np.float32)
    assert (out[1, -1], np.count_nonzero(out)) == (7, 1)


def test_mx_matmul_reaches_the_last_weight(device):
    n, k = 2**17 + 1, 2**15
    data = ending_in(device, (n, k // 2), [0x70], np.uint8)
    scale = device.broadcast(device.put([127] * (k // 32), np.uint8), (n, k // 32))
    b = tw.MXTensor(data, scale, "e2m1")
    out = device.get(tw.mx_matmul(device.put(np.ones(k), np.float32), b))
    assert (out[-1], out[:-1].any()) == (6, False)


def last_expert(backend, experts, n, k):
    """[experts, n, k], all zeros but for a 6 at the very end."""
    data = ending_in(backend, (experts, n, k // 2), [0x70], np.uint8)
    scale = backend.broadcast(backend.put([127] * (k // 32), np.uint8), (experts, n, k // 32))
    return tw.MXTensor(data, scale, "e2m1")


def test_a_grouped_product_reaches_the_last_row_and_the_last_group(device):
    rows, groups, k = 2**19 + 1, 2**17 + 1, 4096
    a = ending_in(device, (rows, k), [2], BF16)
    offsets = device.put([rows - 1] * groups + [rows])
    out = device.get(tw.mx_grouped_matmul(a, last_expert(device, groups, 8, k), offsets))
    assert (out[-1, -1], np.count_nonzero(out)) == (12, 1)


def test_a_grouped_backward_pass_reaches_the_last_group(on):
    groups, k = 2**17 + 1, 4096
    a, offsets = on.zeros((1, k), np.float32).requires_grad_(), on.put([0] * groups + [1])
    tw.mx_grouped_matmul(a, last_expert(on, groups, 8, k), offsets).sum().backward()
    assert (a.grad[0, -1], a.grad.count_nonzero()) == (6, 1)


def test_the_expert_block_and_its_backward_reach_the_last_expert(on):
    experts, width = 2**16 + 1, 256
    matrix = last_expert(on, experts, width, width)
    x = ending_in(on, (1, width), [4], np.float32).requires_grad_()
    out = mx_experts(x, on.put([[experts - 1]]), on.put([[1]], np.float32), matrix, matrix, matrix)
    out.sum().backward()  # the gate's sigmoid is 1, so this is 6 * (6 * x) ** 2
    assert (out[0, -1], out.count_nonzero(), x.grad[0, -1]) == (3456, 1, 1728)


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
