"""mx_grouped_matmul and the expert block. test_autograd.py has the former's gradients."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import formulas
import tilewright as tw
import tilewright.torch
from backends import (
    BF16,
    FLOATS,
    SUM_ERROR,
    Backend,
    assert_close,
    finish,
    normal,
    product_error,
    seeds,
)
from random_mx import FORMATS, length_for, random_mx
from tilewright._experts import mx_experts
from tilewright._mx import select_rows

GPT_OSS = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
ACTIVATIONS = [{}, GPT_OSS, {"limit": 0.5}]


@pytest.fixture
def on(device):
    """The device, with PyTorch's tensors."""
    torch.compiler.reset()
    return device if device.is_gpu else Backend("cpu")


@given(random=seeds)
def test_each_group_meets_its_matrix(backend, random):
    groups, n, k = (int(random.integers(1, top)) for top in (6, 60, 150))
    edges = np.cumsum(random.choice([0, 0, 1, 2, 5, 9, 40], groups + 2))
    offsets, m = edges[:-1].astype(random.choice([np.int32, np.int64])), int(edges[-1])
    a_format, b_format = random.choice(FORMATS, 2)
    k = length_for(k, a_format, b_format)
    b, b_values = random_mx(backend, random, (groups, n, k), b_format)
    if random.random() < 0.5:
        a, a_values = random_mx(backend, random, (m, k), a_format)
    else:
        a_values = normal(random, (m, k), FLOATS[random.integers(3)])
        a = backend.strided(a_values, random)
    bias, dtype = normal(random, (groups, n), BF16), FLOATS[random.integers(3)]

    got = backend.on_any_threads(
        lambda: tw.mx_grouped_matmul(
            a,
            b,
            backend.strided(offsets, random),
            bias=backend.strided(bias, random),
            out=backend.poisoned((m, n), dtype, random),
        )
    )
    want, magnitude = np.zeros((2, m, n))
    for e in range(groups):
        rows = slice(offsets[e], offsets[e + 1])
        want[rows], magnitude[rows] = formulas.matmul(a_values[rows], b_values[e], bias[e])
    assert_close(got, want, magnitude, dtype, product_error(k) if backend.is_gpu else SUM_ERROR)


def test_bad_offsets_are_an_error_and_the_next_call_works(kind):
    a = kind.put(np.ones((3, 32)), "f")
    b = tw.mx_quantize(kind.put(np.ones((2, 1, 32)) * [[[1]], [[2]]], "f"), "e2m1")
    with pytest.raises(IndexError, match=r"offsets\[2\] must be in \[2, 4\), got 1"):
        finish(lambda: tw.mx_grouped_matmul(a, b, kind.put([0, 2, 1])))
    with pytest.raises(TypeError, match="mx_grouped_matmul: offsets must be a NumPy array or"):
        tw.mx_grouped_matmul(a, b, None)
    assert kind.list(tw.mx_grouped_matmul(a, b, kind.put([0, 2, 3]))) == [[32], [32], [64]]


@dataclass
class Layer:
    matrices: list
    biases: dict
    activation: dict
    values: list
    """Of gate, up and down, and then of their biases, in float64."""

    @staticmethod
    def draw(backend, random, experts, width, inner, formats):
        """Gate and up alternate in one tensor, as gpt-oss stores them."""
        both, both_values = random_mx(backend, random, (experts, 2 * inner, width), formats[0], 0.3)
        down, down_values = random_mx(backend, random, (experts, width, inner), formats[1])
        gate, up = (select_rows(both, np.s_[:, i::2]) for i in (0, 1))
        first, second = (normal(random, (experts, n), BF16) for n in (2 * inner, width))
        given = backend.put(first)
        biases = {"gate_bias": given[:, ::2], "up_bias": given[:, 1::2]}
        values = [both_values[:, ::2], both_values[:, 1::2], down_values]
        values += [first[:, ::2], first[:, 1::2], second]
        return Layer(
            [gate, up, down],
            {**biases, "down_bias": backend.put(second)},
            ACTIVATIONS[random.integers(3)],
            [torch.tensor(value.astype("d")) for value in values],
        )

    def __call__(self, x, index, weight, **options):
        options |= self.biases | self.activation
        return mx_experts(x, index, weight, *self.matrices, **options)

    def formula(self, x, index, weight):
        gate, up, down, gate_bias, up_bias, down_bias = (value[index] for value in self.values)
        limit = self.activation.get("limit", math.inf)
        g = (torch.einsum("...sih,...h->...si", gate, x) + gate_bias).clamp(max=limit)
        u = (torch.einsum("...sih,...h->...si", up, x) + up_bias).clamp(-limit, limit)
        hidden = g * torch.sigmoid(self.activation.get("alpha", 1) * g)
        hidden = hidden * (u + self.activation.get("up_offset", 0))
        rows = torch.einsum("...shi,...si->...sh", down, hidden) + down_bias
        return (weight[..., None] * rows).sum(-2)

    def share(self, held):
        biases = {name: bias[held] for name, bias in self.biases.items()}
        return Layer([select_rows(t, held) for t in self.matrices], biases, self.activation, [])


def routed(random, tokens, width, experts, dtype=np.float32):
    """x, index and weight."""
    slots = (*tokens, int(random.integers(2, 5)))
    x = normal(random, (*tokens, width), dtype)
    return x, random.integers(experts, size=slots), normal(random, slots, dtype)


def doubles(*arrays):
    return [torch.tensor(a if a.dtype.kind == "i" else a.astype("d")) for a in arrays]


def assert_near(got, want, dtype):
    """Each element, within a few roundings to `dtype` of the largest."""
    error = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[np.dtype(dtype).name]
    assert got.shape == want.shape
    assert np.abs(got.astype("d") - want.numpy()).max() <= error * want.abs().max()


def draw_sizes(random):
    tokens = [(), (1,), (2, 3), (40,)][random.integers(4)]
    experts, width, inner = (int(random.integers(2, top)) for top in (6, 80, 50))
    formats = random.choice(FORMATS, 2)
    return tokens, experts, length_for(width, formats[0]), length_for(inner, formats[1]), formats


@settings(max_examples=15)
@given(random=seeds)
def test_the_block_matches_float64(backend, random):
    tokens, experts, width, inner, formats = draw_sizes(random)
    layer = Layer.draw(backend, random, experts, width, inner, formats)
    dtype = FLOATS[random.integers(3)]
    arrays = routed(random, tokens, width, experts, dtype)
    got = backend.on_any_threads(lambda: layer(*(backend.strided(a, random) for a in arrays)))
    assert got.dtype == np.float32
    assert_near(got, layer.formula(*doubles(*arrays)), dtype)


@settings(max_examples=15)
@given(random=seeds)
def test_its_gradients_match_float64(on, random):
    tokens, experts, width, inner, formats = draw_sizes(random)
    layer = Layer.draw(on, random, experts, width, inner, formats)
    dtype = FLOATS[random.integers(3)]
    arrays = routed(random, tokens, width, experts, dtype)
    grad = normal(random, arrays[0].shape, dtype)
    wanted = [[0], [2], [0, 2]][random.integers(3)]

    def gradients(function, inputs, grad):
        leaves = [inputs[i].requires_grad_() for i in wanted]
        return torch.autograd.grad(function(*inputs), leaves, grad)

    inputs = [on.strided(array, random).detach() for array in arrays]
    got = gradients(lambda *t: layer(*t, out_dtype=dtype.name), inputs, on.put(grad))
    want = gradients(layer.formula, doubles(*arrays), *doubles(grad))
    for ours, theirs in zip(got, want, strict=True):
        assert_near(on.get(ours), theirs, dtype)


@pytest.mark.parametrize("tokens", [3, 64])
@pytest.mark.parametrize("format", ["e2m1", "nvfp4"])
def test_fast_stays_within_its_bounds(backend, format, tokens):
    random = np.random.default_rng(0)
    matrices = [random_mx(backend, random, (2, 256, 256), format, 1 / 16) for _ in range(3)]
    tensors, values = zip(*matrices, strict=True)
    x, index, weight = routed(random, (tokens,), 256, 2)

    def error(got, want):
        return np.linalg.norm(backend.get(got) - want) / np.linalg.norm(want)

    offsets = backend.put([0, 1, tokens])
    got = tw.mx_grouped_matmul(backend.put(x), tensors[0], offsets, precision="fast")
    assert error(got, np.concatenate([x[:1] @ values[0][0].T, x[1:] @ values[0][1].T])) < 1e-2

    layer = Layer(tensors, {}, {}, doubles(*values, *np.zeros((3, 2, 256))))
    got = layer(*map(backend.put, (x, index, weight)), precision="fast")
    assert error(got, layer.formula(*doubles(x, index, weight)).numpy()) < 2e-2


def small(backend, tokens=7):
    """With NVFP4 for gate and up, and an odd row of MXFP4 for down."""
    random = np.random.default_rng(0)
    layer = Layer.draw(backend, random, 5, 48, 21, ["nvfp4", "e2m1"])
    return layer, routed(random, (tokens,), 48, 5)


def test_shares_of_the_experts_add_up(kind):
    layer, arrays = small(kind)
    shares = [
        layer.share(slice(first, last))(*map(kind.put, arrays), first_expert=first, total_experts=5)
        for first, last in [(0, 2), (2, 2), (2, 5)]
    ]
    assert_near(sum(map(kind.get, shares)), layer.formula(*doubles(*arrays)), np.float32)


@pytest.mark.parametrize("activation", [{}, GPT_OSS], ids=["defaults", "gpt-oss"])
def test_one_graph_serves_any_number_of_tokens(on, activation):
    layer, _ = small(on)
    layer.activation = activation
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")

    def with_gradients(function, tokens):
        x, index, weight = map(on.put, small(on, tokens)[1])
        out = function(x.requires_grad_(), index, weight.requires_grad_())
        return [out, *torch.autograd.grad(out.square().sum(), [x, weight])]

    for tokens, stance in [(7, "default"), (30, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            got = with_gradients(compiled, tokens)
        torch.testing.assert_close(got, with_gradients(layer, tokens), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck's own
def test_opcheck(on):
    layer, arrays = small(on)
    x, index, weight = map(on.put, arrays)
    matrices = [part for t in layer.matrices for part in t._parts]
    block = (x, index, weight, *matrices, *layer.biases.values(), 1.0, math.inf, 0.0, 0, None)
    ops = torch.ops.tilewright
    torch.library.opcheck(ops.mx_experts_backward, (x, *block, torch.float16, torch.float32))
    x.requires_grad_(), weight.requires_grad_()
    torch.library.opcheck(ops.mx_experts, (*block, torch.bfloat16, "exact"))


def test_a_bias_never_gets_a_silent_zero(on):
    layer, arrays = small(on)
    layer.biases["down_bias"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no derivative for the experts' matrices and"):
        layer(*map(on.put, arrays)).sum().backward()


def test_the_block_names_a_bad_argument(kind):
    layer, (x, index, weight) = small(kind)
    inputs = [kind.put(x), kind.put(index), kind.put(weight)]
    with pytest.raises(TypeError, match="mx_experts: alpha must be a number, got str"):
        mx_experts(*inputs, *layer.matrices, alpha="1")
    with pytest.raises(TypeError, match="mx_experts: up must be an MXTensor, got NoneType"):
        mx_experts(*inputs, layer.matrices[0], None, layer.matrices[2])
    index[3, 1] = 5
    with pytest.raises(IndexError, match=r"mx_experts: index\[3, 1\] must be in \[0, 5\), got 5"):
        finish(lambda: layer(inputs[0], kind.put(index), inputs[2]))
