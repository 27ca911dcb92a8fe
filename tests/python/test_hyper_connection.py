"""The PyTorch hyper-connection layer: its values, gradients and initial state."""

import copy
import itertools
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

from backends import random_shape, seeds
from mhc_formulas import assert_near, hyper_connection
from tilewright.torch import HyperConnection
from torch_checks import Recorder, assert_identical


def trained(device, width=19, streams=4, **options):
    """With parameters far from their first values, which hide much."""
    torch.manual_seed(0)
    module = HyperConnection(
        nn.Sequential(nn.Linear(width, width), nn.Tanh()), width, streams, **options
    )
    nn.init.normal_(module.scale)
    nn.init.normal_(module.bias)
    return module.to(device)


def with_gradients(module, x, function=None):
    x = x.detach().requires_grad_()
    module.zero_grad()
    result = (function or module)(x)
    result.backward(torch.linspace(-1, 1, x.numel()).view(x.shape).to(result))
    return [result.detach(), x.grad, *(parameter.grad for parameter in module.parameters())]


def in_float64(module, x):
    twin = copy.deepcopy(module).cpu().double()
    return with_gradients(twin, x.cpu().double(), partial(hyper_connection, twin))


@settings(max_examples=25)
@given(random=seeds)
def test_values_and_gradients_match_float64(on, random):
    n, width = int(random.integers(1, 9)), int(random.integers(1, 100))
    options = {"iters": 3, "eps": 0.01, "norm_eps": 0.3} if random.random() < 0.5 else {}
    module = trained(on.name, width, n, **options)
    x = torch.randn(*random_shape(random, [0, 1, 2]), n, width).to(on.name)
    got = with_gradients(module, x)
    for ours, want in zip(got, in_float64(module, x), strict=True):
        assert_near(ours, want, 1e-4)
    with torch.no_grad():
        assert_identical(module(x), got[0])


def test_the_parameters_learn_from_streams_that_need_no_gradient(on):
    module = trained(on.name)
    x = torch.randn(5, 4, 19).to(on.name)
    got = with_gradients(module, x, lambda t: module(t.detach()))
    assert_identical(got[2:], with_gradients(module, x)[2:])


@pytest.mark.parametrize("frozen", ["weight", "scale", "bias"])
def test_a_frozen_parameter_changes_no_other_gradient(on, frozen):
    module = trained(on.name)
    x = torch.randn(5, 4, 19).to(on.name)
    want = with_gradients(module, x)
    del want[2 + list(module.state_dict()).index(frozen)]
    getattr(module, frozen).requires_grad_(False)
    assert_identical([t for t in with_gradients(module, x) if t is not None], want)


@pytest.mark.parametrize("streams", [1, 2, 4, 8])
def test_it_starts_near_a_plain_residual_and_its_streams_part(streams):
    torch.manual_seed(0)
    module, x = HyperConnection(torch.sin, 64, streams), torch.randn(9, 64)
    result = module(HyperConnection.expand(x, streams))
    assert result.shape == (9, streams, 64)
    torch.testing.assert_close(HyperConnection.collapse(result), x + x.sin(), atol=0.1, rtol=0)
    assert len(result.unique(dim=1)[0]) == streams
    distinct = torch.randn(9, streams, 64)
    module.sublayer = torch.zeros_like
    assert (module(distinct) - distinct).norm() < 0.2 * distinct.norm()


def test_arguments_reach_the_sublayer_and_its_other_results_return():
    module, x = HyperConnection(nn.MultiheadAttention(8, 2), 8), torch.randn(5, 4, 8)
    memory = torch.randn(3, 8)
    result, weights = module(x, memory, memory, average_attn_weights=False)
    assert weights.shape == (2, 5, 3)
    attention = module._modules.pop("sublayer")
    module.sublayer = lambda h_in: attention(h_in, memory, memory)[0]
    assert_near(result, hyper_connection(module, x))


def test_a_sublayer_may_work_in_place():
    module = trained("cpu")
    module.sublayer, x = nn.ReLU(inplace=True), torch.randn(5, 4, 19)
    for got, want in zip(with_gradients(module, x), in_float64(module, x), strict=True):
        assert_near(got, want, 1e-4)


def test_the_kernel_adds_the_two_gradients_and_changes_neither(on):
    module = trained(on.name)
    x = torch.randn(5, 4, 19).to(on.name).requires_grad_()
    result, kept = module(x), []
    result.grad_fn.register_hook(lambda grads, _: kept.extend([grads[0], grads[0].clone()]))
    with Recorder() as recorder:
        result.backward(torch.ones_like(result))
    name, (from_post, *_) = recorder.calls[-1]
    assert name is torch.ops.tilewright.mhc_pre_backward.default
    assert_identical([from_post, kept[0]], [kept[1]] * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_module_of_16_bits(on, dtype):
    module = trained(on.name).to(dtype)
    x = torch.randn(5, 4, 19).to(on.name, dtype)
    for got, want in zip(with_gradients(module, x), in_float64(module, x), strict=True):
        assert got.dtype == dtype
        assert_near(got, want, 4 * torch.finfo(dtype).eps)


def test_autocast_lowers_the_sublayer_alone(on):
    module = trained(on.name)
    x = torch.randn(5, 4, 19).to(on.name)
    lowered = torch.autocast(x.device.type, torch.bfloat16)
    got = with_gradients(module, x, lowered(module.forward))
    module.sublayer.forward = lowered(module.sublayer.forward)
    assert_identical(got, with_gradients(module, x))
    assert got[0].dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(on, reentrant):
    module = trained(on.name)
    x = torch.randn(5, 4, 19).to(on.name)
    got = with_gradients(module, x, partial(checkpoint, module, use_reentrant=reentrant))
    assert_identical(got, with_gradients(module, x))


@pytest.mark.parametrize("frugal", [False, True], ids=["plain", "autocast and checkpoint"])
@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # PyTorch 2.11's own
def test_one_graph_serves_every_number_of_tokens(on, frugal):
    layers = nn.Sequential(trained(on.name), trained(on.name))

    def model(x):
        x = HyperConnection.expand(x, 4)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=frugal):
            x = checkpoint(layers, x, use_reentrant=False) if frugal else layers(x)
        return HyperConnection.collapse(x)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in [("default", 5), ("fail_on_recompile", 7)]:
        x = torch.randn(tokens, 19).to(on.name)
        with torch.compiler.set_stance(stance):
            got = with_gradients(layers, x, compiled)
        torch.testing.assert_close(got, with_gradients(layers, x, model))


def peak_bytes(call):
    """Of PyTorch's allocator on the CPU."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def test_it_needs_at_most_half_the_memory_of_eager_pytorch():
    module = HyperConnection(nn.Identity(), 4096)
    x, grad = torch.randn(2, 1024, 4, 4096, dtype=torch.bfloat16)
    leaves = [x.requires_grad_(), *module.parameters()]
    ours, eager = (
        peak_bytes(lambda f=f: torch.autograd.grad(f(x), leaves, grad)) + 2 * x.nbytes
        for f in (module, partial(hyper_connection, module))
    )
    assert 4 * x.nbytes < ours <= eager / 2


def test_bad_sizes():
    with pytest.raises(ValueError, match=r"streams must be in \[1, 8\], got 9"):
        HyperConnection(nn.Identity(), 16, 9)
    with pytest.raises(ValueError, match="width must be at least 1, got 0"):
        HyperConnection(nn.Identity(), 0)
    with pytest.raises(ValueError, match=r"\[..., 4, 16\], got \[2, 5, 16\]; .*expand"):
        HyperConnection(nn.Identity(), 16)(torch.ones(2, 5, 16))


def test_bad_sublayers():
    x = torch.ones(5, 4, 16)
    with pytest.raises(TypeError, match="sublayer must be a module or a function, got int"):
        HyperConnection(16, 4)
    for result, kind in [(None, "NoneType"), ([x], "list"), ((), "tuple"), ((1, x), "int")]:
        with pytest.raises(TypeError, match=f"the sublayer must return a tensor, .* got {kind}$"):
            HyperConnection(lambda _, result: result, 16)(x, result)
    with pytest.raises(ValueError, match=r"must keep its input's shape \[5, 16\], got \[5, 3\]"):
        HyperConnection(nn.Linear(16, 3), 16)(x)


@pytest.mark.parametrize("gradients", [False, True])
def test_parameters_left_on_the_meta_device(gradients):
    module = HyperConnection(nn.Identity(), 16, device="meta")
    x = torch.ones(5, 4, 16, requires_grad=gradients)
    assert module(x.to("meta")).is_meta
    with pytest.raises(ValueError, match="weight must be on cpu, got meta"):
        module(x)


def test_the_example_learns_as_plain_pytorch_does(monkeypatch):
    example = str(Path(__file__).parents[2] / "examples/hyper_connections.py")
    monkeypatch.setattr("sys.argv", [example, "15"])
    losses = runpy.run_path(example, run_name="__main__")
    assert losses["ours"] == pytest.approx(losses["plain"], rel=1e-4)
    assert losses["ours"][-1] < 0.75 * losses["ours"][0]
