"""Grouped products and the expert block at real sizes. PyTorch computes the float64 side."""

import itertools
import math

import pytest
import torch

import tilewright as tw
from backends import capture
from gpu_products import Operands
from tilewright._experts import mx_experts

GPT_OSS = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
EXPERTS, SLOTS, WIDTH = 32, 4, 2880


class Stacks(Operands):
    def stack(self, experts, n, k, scales=(118, 122)):
        data, scale = self.bytes((experts, n, k // 2)), self.bytes((experts, n, k // 32), *scales)
        return tw.MXTensor(data, scale, "e2m1")

    def skewed(self, shape, experts):
        uniform = torch.rand(shape, generator=self.generator, device=self.gpu.name)
        return (uniform**3 * experts).long()


def part(t, key):
    tensor_scale = None if t.tensor_scale is None else t.tensor_scale.expand(t.shape[:-1])[key]
    return tw.MXTensor(t.data[key], t.scale[key], t.format, tensor_scale=tensor_scale)


@pytest.fixture
def stacks(gpu):
    yield Stacks(gpu)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("groups", "n", "k", "rows"),
    [
        (EXPERTS, 2 * WIDTH, WIDTH, [1, 4, 64, 300, 600, 8192]),
        (8, 301, 4096, [3, 17, 1000]),
        (700, 65, 96, [5, 70_000]),  # two rounds
    ],
    ids=str,
)
def test_small_integers_multiply_exactly(stacks, groups, n, k, rows):
    """Every partial sum fits float32, so not one term can hide in a tolerance."""
    b = stacks.stack(groups, n, k, (126, 128))
    for m, dtype in itertools.product(rows, [torch.bfloat16, torch.float32]):
        a, grad, bias = (
            stacks.bytes(shape, 0, 16) - 8.0 for shape in [(m, k), (m, n), (groups, n)]
        )
        a, bias = a.to(dtype).requires_grad_(), bias.requires_grad_()
        offsets = stacks.skewed(groups + 1, m + 1).sort().values
        offsets[-1] = m
        out = tw.mx_grouped_matmul(a, b, offsets, bias=bias)
        got = [out, *torch.autograd.grad(out, [a, bias], grad)]

        want = [torch.zeros_like(t, dtype=torch.float64) for t in got]
        for e, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):
            if first < end:
                matrix, incoming = stacks.values(part(b, e)), grad[first:end].double()
                want[0][first:end] = a[first:end].detach().double() @ matrix.T + bias[e].detach()
                want[1][first:end], want[2][e] = incoming @ matrix, incoming.sum(0)
        for ours, theirs in zip(got, want, strict=True):
            assert torch.equal(ours, theirs.to(ours.dtype)), f"M={m}, {dtype}"


class Layer:
    """As gpt-oss stores it, with the rows of gate and up in turn."""

    def __init__(self, stacks, format):
        def stack(n):
            if format == "e2m1":
                return stacks.stack(EXPERTS, n, WIDTH)
            # Each expert's gate, up and down have a tensor scale of their own.
            own = (stacks.normal(EXPERTS, n // WIDTH).abs() + 1) / 1024
            rows = own if n == WIDTH else own.repeat(1, WIDTH)
            return stacks.nvfp4((EXPERTS, n), WIDTH, rows)

        self.stacks = stacks
        both = stack(2 * WIDTH)
        self.matrices = [part(both, (slice(None), slice(i, None, 2))) for i in (0, 1)]
        self.matrices.append(stack(WIDTH))
        self.biases = stacks.normal(EXPERTS, WIDTH, 3).bfloat16().unbind(-1)

    def inputs(self, tokens, dtype):
        x, weight = (self.stacks.normal(tokens, size).to(dtype) for size in (WIDTH, SLOTS))
        return x, self.stacks.skewed(weight.shape, EXPERTS), weight

    def __call__(self, x, index, weight, held=slice(0, EXPERTS), limit=7.0):
        gate_bias, up_bias, down_bias = (bias[held] for bias in self.biases)
        return mx_experts(
            x,
            index,
            weight,
            *(part(matrix, held) for matrix in self.matrices),
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            first_expert=held.start,
            total_experts=EXPERTS,
            **GPT_OSS | {"limit": limit},
        )

    def formula(self, x, index, weight, limit=7.0):
        out = torch.zeros_like(x, dtype=torch.float64)
        for e in index.unique().tolist():
            gate, up, down = (self.stacks.values(part(matrix, e)) for matrix in self.matrices)
            gate_bias, up_bias, down_bias = (bias[e] for bias in self.biases)
            token, slot = (index == e).nonzero().T
            g = (x[token].double() @ gate.T + gate_bias).clamp(max=limit)
            u = (x[token].double() @ up.T + up_bias).clamp(-limit, limit)
            rows = (g * torch.sigmoid(GPT_OSS["alpha"] * g) * (u + 1)) @ down.T + down_bias
            out = out.index_add(0, token, weight[token, slot, None] * rows)
        return out


@pytest.fixture(params=["e2m1", "nvfp4"])
def layer(request, stacks):
    return Layer(stacks, request.param)


def assert_rows_near(got, want, dtype):
    error = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}[dtype]
    assert ((got - want).norm(dim=1) <= error * want.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 80, 128, 512, 10_000])  # many tiles, and several rounds
def test_the_block_matches_float64_and_repeats_its_bits(layer, tokens, dtype):
    """An expert's rows fall in another order each time."""
    inputs = layer.inputs(tokens, dtype)
    first, *others = (layer(*inputs) for _ in range(4))
    assert all(torch.equal(first, other) for other in others)
    assert_rows_near(first, layer.formula(*inputs), dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [3, 3000])
def test_its_gradients_match_float64(layer, tokens, dtype):
    """Without a limit, which rounding could put a value on either side of."""
    x, index, weight = layer.inputs(tokens, dtype)
    grad = layer.stacks.normal(*x.shape)

    def gradients(function, x, weight):
        leaves = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
        out = function(leaves[0], index, leaves[1], limit=math.inf)
        return torch.autograd.grad(out, leaves, grad)

    got, want = gradients(layer, x, weight), gradients(layer.formula, x.double(), weight.double())
    assert_rows_near(got[0], want[0], dtype)
    assert_rows_near(got[1].view(1, -1), want[1].view(1, -1), dtype)


@pytest.mark.parametrize("tokens", [1, 300])
def test_one_graph_serves_any_routing_over_shares_of_the_experts(layer, tokens):
    x, index, weight = layer.inputs(tokens, torch.bfloat16)
    shares = [slice(0, 3), slice(3, EXPERTS)]
    graph, result = capture(lambda: sum(layer(x, index, weight, held) for held in shares))
    spread = torch.arange(index.numel(), device=x.device).view_as(index) % EXPERTS
    for routing in (torch.zeros_like(index), spread, torch.full_like(index, EXPERTS - 1)):
        index.copy_(routing)
        graph.replay()
        assert_rows_near(result, layer.formula(x, index, weight), x.dtype)


@pytest.mark.slow
def test_an_expert_beyond_4_gib(stacks):
    b = stacks.stack(2, 64, 64, (126, 128))
    memory = torch.empty(2**32 + 4096, dtype=torch.uint8, device=b.data.device)
    data = memory.as_strided(b.data.shape, (2**32, 32, 1)).copy_(b.data)
    a = (stacks.bytes((3, 64), 0, 16) - 8.0).requires_grad_()
    out = tw.mx_grouped_matmul(a, tw.MXTensor(data, b.scale, "e2m1"), stacks.gpu.put([0, 0, 3]))
    matrix = stacks.values(part(b, 1))
    assert torch.equal(out.double(), a.double() @ matrix.T)
    assert torch.equal(torch.autograd.grad(out, a, a)[0].double(), a.double() @ matrix)
