"""The step before a sublayer on a GPU, at the sizes of real models."""

import pytest
import torch

import mhc_formulas
import tilewright as tw
from backends import Backend, capture
from mhc_formulas import assert_near
from torch_checks import assert_identical

BF16 = torch.bfloat16

SHAPES = [
    (1, 4, 4096, BF16),
    (16, 4, 7168, BF16),
    (256, 4, 4096, torch.float16),  # the most tokens that are reduced beside their Sinkhorn
    (1030, 4, 4096, BF16),
    (2100, 4, 2880, torch.float32),
    (300, 8, 1024, BF16),
    (300, 3, 4099, BF16),
]
each_shape = pytest.mark.parametrize(("tokens", "n", "width", "dtype"), SHAPES, ids=str)


def layer(gpu, tokens, n, width, dtype, seed=0):
    """The arguments of mhc_post, and the parameters."""
    generator = torch.Generator(gpu.name).manual_seed(seed)

    def floats(*shape):
        return torch.randn(shape, generator=generator, device=gpu.name)

    x, h_out, mixes = floats(tokens, n, width), floats(tokens, width), n * (n + 2)
    return (
        [x.to(dtype), floats(tokens, n, n), h_out.to(dtype), floats(tokens, n)],
        [floats(mixes, n * width) * (n * width) ** -0.5, floats(3), floats(mixes)],
    )


def pre_with_gradients(function, inputs, grads):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = function(*leaves)
    return [*(t.detach() for t in results), *torch.autograd.grad(results, leaves, grads)]


def term_sizes(x, weight, scale, bias, grads):
    """The root of the summed squares of the terms, for the gradients of `scale` and of `bias`.

    Each adds up a term for every token, of either sign. The sum may therefore cancel to almost
    nothing, while its error still follows the terms.
    """
    biases = bias.expand(len(x), -1).clone().requires_grad_()
    (to_logits,) = torch.autograd.grad(
        mhc_formulas.mhc_pre(x, weight, scale, biases), biases, grads
    )
    flat = x.flatten(1)
    # A projection is such a sum too, of terms whose squares add up to about 1.
    projections = (flat @ weight.T).abs() / flat.square().mean(1, keepdim=True).sqrt() + 1
    return float((to_logits * projections).norm()), float(to_logits.norm(dim=0).max())


def assert_like_float64(got, inputs, grads):
    inputs, grads = ([tensor.double() for tensor in tensors] for tensors in (inputs, grads))
    want = pre_with_gradients(mhc_formulas.mhc_pre, inputs, grads)
    sizes = [1] * (len(want) - 2) + [*term_sizes(*inputs, grads)]
    for ours, exact, size in zip(got, want, sizes, strict=True):
        assert_near(ours, exact, 1e-4, size)


@each_shape
def test_values_and_gradients_match_float64_and_repeat(gpu, tokens, n, width, dtype):
    (x, h_res, h_out, h_post), parameters = layer(gpu, tokens, n, width, dtype)
    inputs, grads = [x, *parameters], [h_out, h_post, h_res]
    got = pre_with_gradients(tw.mhc_pre, inputs, grads)
    assert_identical(pre_with_gradients(tw.mhc_pre, inputs, grads), got)
    assert_like_float64(got, inputs, grads)


@pytest.mark.parametrize("position", [-2, -1], ids=["scale", "bias"])
def test_that_bound_misses_no_lost_token(position):
    """On the CPU, so that the bound has been tried before it meets a GPU."""
    (x, h_res, h_out, h_post), parameters = layer(Backend("cpu"), 1030, 4, 256, BF16)
    inputs, grads = [x, *parameters], [h_out, h_post, h_res]
    got = pre_with_gradients(tw.mhc_pre, inputs, grads)
    assert_like_float64(got, inputs, grads)
    fewer = [x[1:], *parameters], [grad[1:] for grad in grads]
    got[position] = pre_with_gradients(tw.mhc_pre, *fewer)[position]
    with pytest.raises(AssertionError, match="not close"):
        assert_like_float64(got, inputs, grads)


@each_shape
def test_the_fused_call_is_its_three_parts(gpu, tokens, n, width, dtype):
    post, parameters = layer(gpu, tokens, n, width, dtype)
    x = tw.mhc_post(*post)
    h_pre, h_post, h_res = tw.mhc_coefficients(x, *parameters)
    want = x, tw.mhc_reduce(x, h_pre), h_post, h_res
    assert_identical(tw.mhc_post_pre(*post, *parameters), want)


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_replay_of_three_sublayers(gpu, tokens):
    def decode(post, parameters):
        x, h_res, h_out, h_post = post
        for _ in range(3):
            x, h_out, h_post, h_res = tw.mhc_post_pre(x, h_res, h_out, h_post, *parameters)
        return x, h_out, h_post, h_res

    post, parameters = layer(gpu, tokens, 4, 4096, BF16)
    graph, got = capture(lambda: decode(post, parameters))
    fresh, _ = layer(gpu, tokens, 4, 4096, BF16, seed=1)
    for captured, values in zip(post, fresh, strict=True):
        captured.copy_(values)
    graph.replay()
    assert_identical(got, decode(fresh, parameters))


@pytest.mark.slow
def test_both_passes_reach_a_token_past_two_to_the_31_elements(gpu):
    (x, h_res, h_out, h_post), parameters = layer(gpu, 1, 4, 4096, BF16)
    last = [x, h_out, h_post, h_res]
    x, *grads = (torch.cat([t.new_zeros(131072, *t.shape[1:]), t]) for t in last)
    got = pre_with_gradients(tw.mhc_pre, [x, *parameters], grads)
    ours = [*(t[-1:] for t in got[:4]), *got[4:]]
    assert_like_float64(ours, [last[0], *parameters], last[1:])
    del x, grads, got, ours
    torch.cuda.empty_cache()
