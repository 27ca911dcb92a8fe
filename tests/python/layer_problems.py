"""Small MXLinear and MXExperts layers, each with its inputs and the same function in float64."""

import torch
from torch import nn
from torch.nn.utils import parametrize

import formulas
import tilewright as tw
from checkpoints import assert_near, packed
from random_mx import length_for
from tilewright.torch import MXExperts, MXLinear

GATING = {"alpha": 1.7, "limit": 2.0, "up_offset": 1.0}


def mx_and_values(format, *shape, parts=1, interleaved=False):
    """With NVFP4, each of the `parts` that make up a matrix has a tensor scale of its own."""
    if format == "e2m1":
        data, scale, values = packed(torch.randn(shape) / 4)
        return tw.MXTensor(data, scale, format, k=shape[-1]), values.double()
    if format != "nvfp4":
        data, scale = formulas.mx_quantize(torch.randn(shape).numpy() / 4, format, "rceil")
        values = torch.from_numpy(formulas.mx_dequantize(data, scale, format, shape[-1]))
        return tw.MXTensor(torch.from_numpy(data), torch.from_numpy(scale), format), values.double()
    data, scale, _ = formulas.nvfp4_quantize(torch.randn(shape).numpy())
    own, rows = (1 + 3 * torch.rand(*shape[:-2], parts)) * 1e-4, shape[-2] // parts
    if parts > 1:
        own = own.tile(rows) if interleaved else own.repeat_interleave(rows, -1)
    weight = tw.MXTensor(torch.from_numpy(data), torch.from_numpy(scale), format, tensor_scale=own)
    return weight, torch.from_numpy(formulas.nvfp4_dequantize(data, scale, own.numpy()))


def linear_problem(group=None, rows=7, format="e2m1"):
    """A layer, its inputs, and the same function in float64."""
    torch.manual_seed(0)
    k = length_for(45, format)
    weight, values = mx_and_values(format, rows, k, parts=rows)
    bias, x = nn.Parameter(torch.randn(rows)), torch.randn(2, 3, k, requires_grad=True)
    return MXLinear(weight, bias, group=group), (x,), lambda x: x.double() @ values.T + bias


def experts_problem(group=None, experts=5, interleaved=True, format="e2m1", down_format=None):
    torch.manual_seed(0)
    down_format = down_format or format
    inner = 48 if down_format == "nvfp4" else 32
    gate_up, first = mx_and_values(format, experts, 2 * inner, 96, parts=2, interleaved=interleaved)
    down, second = mx_and_values(down_format, experts, 96, inner)
    biases = torch.randn(experts, 2 * inner), torch.randn(experts, 96)

    def formula(x, index, weight, first_update=0, second_update=0):
        both = torch.einsum("th,tkih->tki", x.double(), (first + first_update)[index])
        both = both + biases[0][index]
        gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
        gate, up = gate.clamp(max=2), up.clamp(-2, 2)
        hidden = gate * torch.sigmoid(1.7 * gate) * (up + 1)
        each = torch.einsum("tki,tkhi->tkh", hidden, (second + second_update)[index])
        return ((each + biases[1][index]) * weight[..., None]).sum(1)

    x, weight = torch.randn(6, 96, requires_grad=True), torch.rand(6, 2, requires_grad=True)
    layer = MXExperts(gate_up, down, *biases, interleaved=interleaved, **GATING, group=group)
    return layer, (x, torch.randint(experts, (6, 2)), weight), formula


class LowRank(nn.Module):
    """A parametrisation that adds as PEFT's does."""

    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = left, right

    def forward(self, weight):
        return torch.baddbmm(weight, self.left, self.right, alpha=0.5)


def adapted_experts_problem(group=None, is_k_first=False, **options):
    """The inputs end in the four factors of an adapter of rank 3."""
    layer, inputs, formula = experts_problem(group, **options)
    names, factors = ("gate_up_proj", "down_proj"), []
    if is_k_first:
        dense = nn.Module()
        for name in names:
            setattr(dense, name, torch.empty(getattr(layer, name).shape, device="meta").mT)
        layer._take_over_from(dense)
    for name in names:
        experts, rows, columns = getattr(layer, name).shape
        factors += [torch.randn(experts, rows, 3) / 4, torch.randn(experts, 3, columns) / 4]

    def adapted_layer(x, index, weight, *factors):
        layer.to(x.device)
        for name, left, right in zip(names, factors[::2], factors[1::2], strict=True):
            parametrize.register_parametrization(layer, name, LowRank(left, right))
        try:
            return layer(x, index, weight)
        finally:
            for name in names:
                parametrize.remove_parametrizations(layer, name, leave_parametrized=False)

    def adapted_formula(x, index, weight, *factors):
        pairs = zip(factors[::2], factors[1::2], strict=True)
        updates = [0.5 * left.double() @ right.double() for left, right in pairs]
        return formula(x, index, weight, *(u.mT if is_k_first else u for u in updates))

    return adapted_layer, (*inputs, *(f.requires_grad_() for f in factors)), adapted_formula


def with_gradients(function, inputs):
    out = function(*inputs).float()
    slope = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [tensor.detach().cpu() for tensor in (out, *torch.autograd.grad(out, leaves, slope))]


def assert_all_near(got, want, error=1e-5):
    for pair in zip(got, want, strict=True):
        assert_near(*pair, error)
