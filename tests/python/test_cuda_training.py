"""The training kernels on a GPU against the CPU's, which other files hold to formulas.

The inputs are small, since tools/gpu_run.sh runs this file under compute-sanitizer.
"""

import pytest
import torch

import tilewright as tw
from tilewright._experts import mx_experts
from tilewright.bench.timers import capturing
from tilewright.torch import GradScaler, clip_grad_norm_

ROWS, SEGMENTS = 600, 5


def inputs(device, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(ROWS, 4, 8, generator=generator).to(device, dtype).requires_grad_()
    skewed = torch.rand(ROWS, generator=generator) ** 4
    return x, (skewed * SEGMENTS).long().to(device)


def scatters(x, index):
    plan = tw.ScatterPlan(index, SEGMENTS)
    indptr = torch.arange(SEGMENTS + 1, device=x.device) ** 3
    parts = [
        tw.scatter_mean(x, plan, 0),
        tw.scatter_max(x, index, 0, dim_size=SEGMENTS)[0],
        tw.scatter_std(x, plan, 0),
        tw.scatter_mul(x[:9], index[:9], 0, dim_size=SEGMENTS),
        tw.segment_mean_csr(tw.scatter_log_softmax(x, plan, 0), indptr),
        tw.scatter_max(index, plan)[0][:, None, None] * x[:SEGMENTS],
    ]
    return torch.stack(parts)


def aggregates(x, index):
    graph = tw.Graph(torch.arange(ROWS, device=x.device) // 2, index, ROWS, SEGMENTS)
    weighted = tw.aggregate(x, graph, reduce="mean", weight=x[..., 0])
    return weighted + tw.aggregate(x, graph, reduce="max")


def softmaxes(x, _):
    y = x.flip(0)
    return tw.softmax_grad(x, y) + tw.softmax_grad_front(x, y, dim=1)[:, None].to(x.dtype)


def odd_softmax(x, _):
    """Each row has a head and a tail of its own length."""
    dy, y = x.view(2, -1)[:, : 9 * 257].unflatten(1, (9, 257))
    return tw.softmax_grad(dy, y)


def mixing(x, _):
    four = tw.mhc_post(x, x[..., :4].float(), x[:, 0], x[..., 0].float())
    return four[:, :3] + tw.mhc_post(x[:, :3], None, x[:, 0], x[:, :3, 0].float())


def mixing_eight(x, _):
    streams = x.view(-1, 8, 8)
    return tw.mhc_post(streams, streams.float(), streams[:, 0], streams[..., 0].float())


def connecting(x, _):
    """Many tokens, and then a few, which take other launches."""
    values = x.float().flatten()
    weight, scale, bias = values[:768].view(24, 32) / 6, values[768:771], values[800:824]
    h_in, h_post, h_res = tw.mhc_pre(x, weight, scale, bias)
    few = x[:9], tw.mhc_sinkhorn(h_res[:9]), h_in[:9], h_post[:9]
    streams, h_in, h_post, _ = tw.mhc_post_pre(*few, weight, scale, bias)
    return h_in + tw.mhc_reduce(streams, h_post)


def product(x, _):
    weights = tw.mx_quantize(x.detach().reshape(200, 96), "e2m1")
    return tw.mx_matmul(x.reshape(200, 96)[:37], weights, bias=x[:200, 0, 0])


def other_formats(x, _):
    """Each format has a backward kernel for few tokens, and one for many."""
    rows = x.reshape(200, 96)
    weights = [tw.mx_quantize(rows.detach(), format) for format in ("nvfp4", "e4m3", "e5m2")]
    return torch.cat([tw.mx_matmul(rows[:tokens], b) for b in weights for tokens in (9, 150)])


def matrices(x):
    return tw.mx_quantize(x.detach().flatten()[: SEGMENTS * 1024].view(-1, 32, 32) / 4, "e2m1")


def grouped(x, index):
    offsets = (index[:, None] < torch.arange(SEGMENTS + 1, device=x.device)).sum(0)
    return tw.mx_grouped_matmul(x.flatten(1), matrices(x), offsets, bias=x[:SEGMENTS].flatten(1))


def experts(x, index):
    b = matrices(x)
    return mx_experts(x[:200].flatten(1), index.view(200, 3), x[200:400, 0, :3], b, b, b)


def with_gradient(function, x, index):
    result = function(x, index)
    return result.detach(), torch.autograd.grad(result, x, torch.ones_like(result))[0]


def assert_like_the_cpu(got, function, dtype, seed=0):
    in_float32 = 1e-4 if function is connecting else 1e-5  # its projection keeps 16 bits
    tolerance = 2**-5 if dtype == torch.bfloat16 else in_float32
    for ours, want in zip(got, with_gradient(function, *inputs("cpu", dtype, seed)), strict=True):
        allowed = tolerance * float(want.abs().max())
        torch.testing.assert_close(ours.cpu(), want, atol=allowed, rtol=0)


FUNCTIONS = [
    *(scatters, aggregates, softmaxes, odd_softmax),
    *(mixing, mixing_eight, connecting),
    *(product, other_formats, grouped, experts),
]
CASES = [(function, dtype) for function in FUNCTIONS for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.parametrize(("function", "dtype"), [*CASES, (scatters, torch.float64)])
def test_values_and_gradients(gpu, function, dtype):
    assert_like_the_cpu(with_gradient(function, *inputs(gpu.name, dtype)), function, dtype)


@pytest.mark.parametrize(("function", "dtype"), CASES)
def test_a_replay_of_both_passes(gpu, function, dtype):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x, index = inputs(gpu.name, dtype)
        with_gradient(function, x, index)
        with capturing(torch, stream) as graph:
            got = with_gradient(function, x, index)
        for captured, fresh in zip((x, index), inputs(gpu.name, dtype, 1), strict=True):
            captured.detach().copy_(fresh.detach())
        graph.replay()
    stream.synchronize()
    assert_like_the_cpu(got, function, dtype, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unscaling_and_clipping(gpu, dtype):
    x, _ = inputs(gpu.name, dtype)
    scaler = GradScaler(x.device.type, init_scale=8.0)
    scaler.scale((x**2).sum() / 2).backward()
    scaler.unscale_(torch.optim.SGD([x]))
    norm = clip_grad_norm_(x, 1.0)
    torch.testing.assert_close(norm, x.detach().double().norm(), atol=0, rtol=1e-6)
    torch.testing.assert_close(x.grad, x.detach() / norm)
    assert scaler.culprits() == []
