"""Code written for dense weights reads a packed one rightly, and cannot write to it."""

import copy
import io
import operator
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import tilewright as tw
from checkpoints import assert_near
from layer_problems import (
    assert_all_near,
    experts_problem,
    linear_problem,
    mx_and_values,
    with_gradients,
)
from tilewright.torch import MXExperts, MXLinear

SIZE = 32  # The weight is square, so that a transposed product would run and be wrong.

READS = {
    "linear": lambda w, x: functional.linear(x, w, x[0]),
    "linear by keywords": lambda w, x: functional.linear(input=x, weight=w),
    "as the input of linear": lambda w, x: functional.linear(w, x),
    "on the left": lambda w, x: w @ x,
    "on the right": lambda w, x: x @ w,
    "matmul": lambda w, x: torch.matmul(w, x),
    "transposed": lambda w, x: x @ w.t() + w.T,
    "arithmetic": lambda w, x: (w - x) * (x - w) / (2 + w**2) + -w,
    "converted": lambda w, x: w.float() * x + w.to(torch.float64).float() + w.to("cpu") + w.to(x),
    "compared": lambda w, x: x * (w == 0) + (w != 0) + (w > x),
    "viewed": lambda w, x: w.view(2, -1).reshape(SIZE, SIZE) * x,
    "joined": lambda w, x: torch.cat([w, w, x]),
    "indexed": lambda w, x: w[3] * x + w[:, :1],
    "split": lambda w, x: w.chunk(2)[1] @ x,
    "sized": lambda w, x: x * (w.size(0) + w.shape[1] + w.ndim + w.numel() + len(w)),
    "copied and changed": lambda w, x: w.detach().clone().add_(x),
    "added to another": lambda w, x: x.clone().add_(w),
}
WRITES = {
    "method": lambda w, x: w.copy_(x),
    "operator": lambda w, x: operator.iadd(w, x),
    "item": lambda w, x: operator.setitem(w, 0, 0.0),
    "initialisation": lambda w, x: nn.init.normal_(w),
    "out": lambda w, x: torch.add(x, x, out=w),
    "inplace": lambda w, x: functional.relu(w, inplace=True),
    "list": lambda w, x: torch._foreach_mul_([w], 2),
    "detached": lambda w, x: w.detach().copy_(x),
    "view": lambda w, x: w.t()[0].zero_(),
    "part": lambda w, x: w.chunk(2)[0].zero_(),
    "data": lambda w, x: setattr(w, "data", x),
    "data's operator": lambda w, x: operator.iadd(w.data, x),
    "data's method": lambda w, x: w.data.zero_(),
    "data's item": lambda w, x: operator.setitem(w.data, 0, 0),
}


@pytest.fixture(params=["e2m1", "nvfp4"])
def square(request):
    """A layer, its weight's values, and another matrix."""
    torch.manual_seed(0)
    weight, values = mx_and_values(request.param, SIZE, SIZE)
    return MXLinear(weight), values.float(), torch.randn(SIZE, SIZE)


def weight_and_placeholder(layer):
    return layer.weight, dict(layer.named_parameters())["weight"]


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_the_values_and_passes_gradients(square, name):
    layer, values, x = square
    inputs = [x.requires_grad_()]
    want = with_gradients(lambda x: READS[name](values, x), inputs)
    for weight in weight_and_placeholder(layer):
        assert_all_near(with_gradients(lambda x, w=weight: READS[name](w, x), inputs), want)


@pytest.mark.parametrize("name", ["linear", "on the left", "on the right", "matmul", "transposed"])
def test_a_read_compiles(name):
    weight, values = mx_and_values("e2m1", SIZE, SIZE)
    layer, x = MXLinear(weight), torch.randn(SIZE, SIZE)

    def parent(x):
        return READS[name](layer.weight, x.to(layer.weight.dtype))

    torch.compiler.reset()
    compiled = torch.compile(parent, fullgraph=not name.startswith("on the"), backend="eager")
    assert_near(compiled(x), READS[name](values.float(), x))


def test_linear_and_questions_about_the_weight_dequantise_nothing(square, monkeypatch):
    layer, _, x = square
    monkeypatch.delattr("tilewright.torch._models.packed.mx_dequantize")
    assert torch.equal(functional.linear(x, layer.weight), layer(x))
    for weight in weight_and_placeholder(layer):
        assert (weight.size(), weight.is_cuda, weight.requires_grad) == (x.shape, False, False)


def test_multihead_attention_reads_its_packed_projection(square):
    layer, values, x = square
    attention = nn.MultiheadAttention(SIZE, 2, bias=False).eval()
    attention.out_proj.weight.data = values
    want = attention(x, x, x)[0].detach()
    attention.out_proj = layer
    assert_near(attention(x, x, x)[0].detach(), want)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_refused_and_changes_nothing(square, name):
    layer, values, x = square
    for weight in weight_and_placeholder(layer):
        with pytest.raises(NotImplementedError, match=r"packed.*original model"):
            WRITES[name](weight, x)
    assert_near(tw.mx_dequantize(layer.weight), values)


def test_a_weight_cannot_be_replaced_or_trained(square):
    layer, _, x = square
    for change in (
        lambda: setattr(layer, "weight", x),
        lambda: setattr(layer, "weight", nn.Parameter(x)),
        lambda: setattr(experts_problem()[0], "down_proj", nn.Parameter(x)),
        lambda: layer.weight.requires_grad_(),
    ):
        with pytest.raises(NotImplementedError, match="packed"):
            change()


def test_data_serves_as_bytes_and_never_as_values(square):
    layer, values, x = square
    weight, saved = layer.weight, io.BytesIO()
    assert isinstance(weight, tw.MXTensor)
    assert weight.data.numpy().ctypes.data == layer.weight_packed.data_ptr()
    assert torch.equal((weight.data >> 4).float(), (layer.weight_packed >> 4).float())
    torch.save(weight.data, saved)
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue())), layer.weight_packed)
    again = tw.MXTensor(weight.data, weight.scale, weight.format, tensor_scale=weight.tensor_scale)
    for packed in (weight, again, weight.to("cpu")):
        assert_near(tw.mx_matmul(x.requires_grad_(), packed).detach(), x.detach() @ values.T)
        assert type(MXLinear(packed).weight_packed) is torch.Tensor
    for misread in (torch.Tensor.float, torch.abs, torch.norm, lambda data: data.clone().t() * 2):
        with pytest.raises(NotImplementedError, match="packed bytes"):
            misread(weight.data)


@pytest.fixture(params=[linear_problem, experts_problem])
def problem(request):
    return request.param()


def test_the_experts_placeholders_have_their_values():
    (gate_up, first), (down, second) = (mx_and_values("nvfp4", 3, n, 32) for n in (64, 32))
    layer = MXExperts(gate_up, down)
    assert_all_near(
        [layer.gate_up_proj.clone(), layer.down_proj.clone()], [first.float(), second.float()]
    )


def test_unfreezing_a_model_and_stepping_an_optimizer_leaves_packed_weights(problem):
    layer, inputs, _ = problem
    before = copy.deepcopy(layer.state_dict())
    optimizer = torch.optim.AdamW(layer.requires_grad_(True).parameters())
    layer(*inputs).sum().backward()
    nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    optimizer.step()
    changed = [key for key, t in layer.state_dict().items() if not torch.equal(t, before[key])]
    unfrozen = [name for name, p in layer.named_parameters() if p.requires_grad]
    assert changed == unfrozen == (["bias"] if isinstance(layer, MXLinear) else [])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_placeholders_follow_their_own_layer(problem, duplicate):
    layer = problem[0]
    first = next(layer.parameters()).clone()
    other = duplicate(layer)
    zeros = {key: torch.zeros_like(t) for key, t in layer.state_dict().items()}
    other.to("meta").half().load_state_dict(zeros, assign=True)
    placeholder = next(other.parameters())
    assert (placeholder.shape, placeholder.dtype, placeholder.is_cpu) == (
        first.shape,
        torch.float16,
        True,
    )
    assert not placeholder.any()
    assert torch.equal(next(layer.parameters()), first)
    gone = weakref.ref(other)
    del other
    assert gone() is None


def test_a_dense_weight_is_an_unexpected_key(square):
    layer, values, _ = square
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"weight"'):
        layer.load_state_dict(layer.state_dict() | {"weight": values})


@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_exports(problem, strict):
    layer, inputs, _ = problem
    exported = torch.export.export(layer, inputs, strict=strict).module()
    assert torch.equal(exported(*inputs), layer(*inputs))
