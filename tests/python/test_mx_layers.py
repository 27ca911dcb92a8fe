"""MXLinear, MXExperts and quantize_ on plain PyTorch modules."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import tilewright as tw
from backends import GPUS
from checkpoints import assert_near, packed
from layer_problems import (
    adapted_experts_problem,
    assert_all_near,
    experts_problem,
    linear_problem,
    with_gradients,
)
from tilewright.torch import MXExperts, MXLinear, quantize_


@pytest.fixture(params=["e2m1", "nvfp4", "e4m3"])
def format(request):
    return request.param


@pytest.fixture(params=["linear", "interleaved experts", "halved experts"])
def problem(request, format):
    if request.param == "linear":
        return linear_problem(format=format)
    return experts_problem(interleaved="interleaved" in request.param, format=format)


@pytest.mark.parametrize("place", ["cpu", "cuda"] if GPUS else ["cpu"])
def test_values_and_gradients(problem, place):
    layer, inputs, formula = problem
    got = with_gradients(layer.to(place), [tensor.to(place) for tensor in inputs])
    layer.cpu()
    assert_all_near(got, with_gradients(formula, inputs))


@pytest.mark.parametrize("place", ["cpu", "cuda"] if GPUS else ["cpu"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("is_k_first", [False, True])
def test_experts_with_low_rank_terms(format, interleaved, is_k_first, place):
    options = {"format": format, "interleaved": interleaved, "is_k_first": is_k_first}
    layer, inputs, formula = adapted_experts_problem(experts=9, **options)
    got = with_gradients(layer, [tensor.to(place) for tensor in inputs])
    assert_all_near(got, with_gradients(formula, inputs))


@pytest.mark.parametrize(("format", "down_format"), [("e2m1", "nvfp4"), ("nvfp4", "e5m2")])
def test_down_may_have_a_format_of_its_own(format, down_format):
    layer, inputs, formula = experts_problem(format=format, down_format=down_format)
    assert_all_near(with_gradients(layer, inputs), with_gradients(formula, inputs))


def test_low_rank_terms_never_make_a_dense_weight():
    layer, inputs, _ = adapted_experts_problem()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        with_gradients(layer, inputs)
    one_experts_down = 96 * 32 * 4
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < one_experts_down


def test_adapted_experts_take_and_refuse_what_plain_ones_do():
    layer, (x, index, weight, *factors), _ = adapted_experts_problem()
    want = layer(x, index, weight, *factors)
    batched = layer(x.view(2, 3, -1), index.int().view(2, 3, -1), weight.view(2, 3, -1), *factors)
    assert torch.equal(batched, want.view(2, 3, -1))
    assert layer(x[:0], index[:0], weight[:0], *factors).shape == (0, 96)
    for wrong in (-1, 5):
        with pytest.raises(IndexError, match=rf"index must lie in \[0, 5\), got {wrong}"):
            layer(x, index.index_fill(0, torch.tensor(2), wrong), weight, *factors)
    with pytest.raises(ValueError, match="index and weight must have one shape"):
        layer(x, index[:3], weight[:3], *factors)
    with pytest.raises(TypeError, match="index must have dtype int32 or int64, got float32"):
        layer(x, index.float(), weight, *factors)


def test_a_parametrisation_that_does_not_add_is_refused():
    layer, inputs, _ = experts_problem()
    parametrize.register_parametrization(layer, "down_proj", nn.Tanh())
    with pytest.raises(NotImplementedError, match="down_proj is packed"):
        layer(*inputs)
    with pytest.raises(RuntimeError, match="set_"):  # PyTorch's words around ours
        parametrize.remove_parametrizations(layer, "down_proj", leave_parametrized=True)


def test_biases_train():
    layer, (x,), _ = linear_problem()
    layer(x).sum().backward()
    assert layer.bias.grad.tolist() == [6] * 7


def test_the_weight_answers_as_a_dense_one_would():
    """Many models cast to `weight.dtype`, and PEFT puts its adapters on `weight.device`."""
    model = nn.Sequential(nn.Linear(32, 4, bias=False, dtype=torch.bfloat16))
    values = packed(model[0].weight.float())[2]
    quantize_(model)
    assert isinstance(model[0], nn.Linear)
    assert torch.equal(tw.mx_dequantize(model[0].weight), values)
    assert (model[0].weight.shape, model[0].weight.dtype) == ((4, 32), torch.bfloat16)
    weight = model.half().to("meta")[0].weight
    assert (weight.dtype, weight.device.type) == (torch.float16, "meta")


def test_it_compiles(problem):
    torch.compiler.reset()
    layer, inputs, _ = problem
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_all_near(with_gradients(compiled, inputs), with_gradients(layer, inputs), 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrower_dtype_leaves_the_bytes_and_the_tensor_scales(problem, dtype):
    layer, (x, *rest), formula = problem
    want = formula(x, *rest).float()
    before = {key: t.clone() for key, t in layer.named_buffers() if "bias" not in key}
    with torch.autocast("cpu", dtype):
        lowered = layer(x, *rest)
    converted = layer.to(dtype)(x.to(dtype), *rest)
    torch.testing.assert_close(
        {key: layer.get_buffer(key) for key in before}, before, rtol=0, atol=0
    )
    for got in (lowered, converted):
        assert got.dtype == dtype
        assert_near(got.float(), want, 4 * torch.finfo(dtype).eps)


def test_state_dict_keys_are_those_of_the_checkpoints():
    def stored(layer):
        return {key: (list(t.shape), t.dtype) for key, t in layer.state_dict().items()}

    assert stored(linear_problem()[0]) == {
        "weight_packed": ([7, 23], torch.uint8),
        "weight_scale": ([7, 2], torch.uint8),
        "bias": ([7], torch.float32),
    }
    assert stored(experts_problem()[0]) == {
        "gate_up_proj_blocks": ([5, 64, 3, 16], torch.uint8),
        "gate_up_proj_scales": ([5, 64, 3], torch.uint8),
        "gate_up_proj_bias": ([5, 64], torch.float32),
        "down_proj_blocks": ([5, 96, 1, 16], torch.uint8),
        "down_proj_scales": ([5, 96, 1], torch.uint8),
        "down_proj_bias": ([5, 96], torch.float32),
    }
    assert stored(linear_problem(format="nvfp4")[0]) == {
        "weight_packed": ([7, 24], torch.uint8),
        "weight_scale": ([7, 3], torch.uint8),
        "weight_tensor_scale": ([7], torch.float32),
        "bias": ([7], torch.float32),
    }
    assert stored(experts_problem(format="nvfp4")[0]) == {
        "gate_up_proj_blocks": ([5, 96, 6, 8], torch.uint8),
        "gate_up_proj_scales": ([5, 96, 6], torch.uint8),
        "gate_up_proj_tensor_scale": ([5, 96], torch.float32),
        "gate_up_proj_bias": ([5, 96], torch.float32),
        "down_proj_blocks": ([5, 96, 3, 8], torch.uint8),
        "down_proj_scales": ([5, 96, 3], torch.uint8),
        "down_proj_tensor_scale": ([5, 96], torch.float32),
        "down_proj_bias": ([5, 96], torch.float32),
    }


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_its_tensor_scales_whole(assign):
    source, inputs, _ = linear_problem(format="nvfp4")
    state, key = source.state_dict(), "weight_tensor_scale"
    weight = tw.mx_quantize(torch.ones(7, 48), "nvfp4")
    model = nn.Sequential(MXLinear(weight, torch.zeros(7))).half().double().float()
    with pytest.raises(TypeError, match=f"{key} must have dtype float32, got float16"):
        model[0].load_state_dict(state | {key: state[key].half()}, assign=assign)
    with pytest.raises(RuntimeError, match=f"Missing key.*{key}"):
        model[0].load_state_dict({k: t for k, t in state.items() if k != key}, assign=assign)
    model.load_state_dict({f"0.{k}": t for k, t in state.items()}, assign=assign)
    assert torch.equal(model(*inputs), source(*inputs))
    assert torch.equal(
        tw.mx_dequantize(model.bfloat16()[0].weight), tw.mx_dequantize(source.weight)
    )


def test_nvfp4_bytes_are_never_loaded_as_mxfp4():
    """With K = 16 the two formats' bytes have the same shapes."""
    mxfp4, nvfp4 = (MXLinear(tw.mx_quantize(torch.ones(2, 16), f)) for f in ("e2m1", "nvfp4"))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*weight_tensor_scale"):
        mxfp4.load_state_dict(nvfp4.state_dict())


def test_one_kind_of_mxfp8_is_never_loaded_as_the_other():
    e4m3, e5m2 = (MXLinear(tw.mx_quantize(torch.ones(2, 32), f)) for f in ("e4m3", "e5m2"))
    assert e5m2(torch.ones(32)).tolist() == [32, 32]
    with pytest.raises(TypeError, match="weight_packed must hold e5m2, got float8_e4m3fn"):
        e5m2.load_state_dict(e4m3.state_dict())


@pytest.mark.parametrize("factor", [0.3, np.float32([0.3]), torch.tensor([0.3] * 3)], ids=repr)
def test_a_layer_keeps_a_copy_of_any_tensor_scale(factor):
    data, scale = np.full((3, 8), 0x22, np.uint8), np.full((3, 1), 0x38, np.uint8)
    weight = tw.MXTensor(data, scale, "nvfp4", tensor_scale=factor)
    layer = MXLinear(weight).half()
    assert torch.equal(tw.mx_dequantize(layer.weight), torch.full((3, 16), 0.3))
    layer.weight_tensor_scale.zero_()
    assert weight.tensor_scale.all()


@pytest.mark.parametrize("assign", [False, True])
def test_loading_takes_the_bits_of_any_byte_dtype(problem, assign):
    layer, inputs, _ = problem
    state = layer.state_dict()
    scale = next(key for key in state if "scale" in key)
    empty = pickle.loads(pickle.dumps(layer)).to("meta")
    empty = empty if assign else empty.to_empty(device="cpu")
    with pytest.raises(TypeError, match=f"{scale} must hold bytes, got float16"):
        empty.load_state_dict(state | {scale: state[scale].half()}, assign=assign)
    empty.load_state_dict(state | {scale: state[scale].view(torch.float8_e8m0fnu)}, assign=assign)
    assert torch.equal(empty.float()(*inputs), layer(*inputs))


def test_numpy_weights_are_shared_unless_they_are_read_only():
    weight = tw.mx_quantize(np.full((3, 32), 1.5, np.float32), "e2m1")
    assert MXLinear(weight).weight_packed.data_ptr() == weight.data.ctypes.data
    spare = np.broadcast_to(np.array([weight.scale[0, 0], 255], np.uint8), (3, 2))
    layer = MXLinear(tw.MXTensor(weight.data, spare, "e2m1"), np.arange(3, dtype=np.float32))
    assert layer.weight_scale.shape == (3, 1)
    assert layer(torch.ones(32)).tolist() == [48, 49, 50]


def test_bad_weights_are_refused():
    def mx(*shape, format="e2m1"):
        return tw.mx_quantize(torch.ones(shape), format)

    def trained(*shape):
        weight = mx(*shape, format="nvfp4")
        weight.tensor_scale.requires_grad_()
        return weight

    for call, message in [
        (lambda: MXLinear(torch.ones(2, 32)), "weight must be an MXTensor"),
        (lambda: MXLinear(mx(2, 2, 32)), r"must have shape \[N, K\]"),
        (lambda: MXLinear(mx(2, 32), torch.ones(3)), r"bias must have shape \[2\]"),
        (lambda: MXLinear(mx(2, 32), group=2), "group must be a ProcessGroup"),
        (lambda: MXExperts(mx(2, 32, 32), mx(2, 32, 32)), r"must have shape \[2, 64, 32\]"),
        (
            lambda: MXExperts(mx(2, 64, 32), mx(2, 32, 32), torch.ones(2, 64, requires_grad=True)),
            "gate_up_bias gets no gradient",
        ),
        (lambda: MXExperts(mx(2, 16, 32), mx(2, 32, 8)), "I must be a multiple of 32 for e2m1"),
        (lambda: MXLinear(trained(2, 32)), "MXLinear: weight.tensor_scale gets no gradient"),
        (
            lambda: MXExperts(mx(2, 64, 32, format="nvfp4"), trained(2, 32, 32)),
            "MXExperts: down.tensor_scale gets no gradient",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_quantize_leaves_what_it_must():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    names = ["plain", "gate_proj", "gate", "router", "lm_head", "tied", "hooked", "asked"]
    model = nn.ModuleDict({name: nn.Linear(32, 4) for name in names})
    model.update({"embed": nn.Embedding(4, 32), "odd": nn.Linear(33, 4), "own": Doubled(32, 4)})
    model["encoder"] = nn.TransformerEncoderLayer(32, 2, 32)
    model.tied.weight = model.embed.weight
    model.hooked.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="keep must name modules of the model, got 'sked'"):
        quantize_(model, keep=["sked"])
    with pytest.raises(ValueError, match="lone layer"):
        quantize_(model.plain)
    model.asked.double()
    with pytest.raises(TypeError, match=r"asked must have .* weights, got float64"):
        quantize_(model)
    bias, weight = model.plain.bias, model.plain.weight.detach()
    assert quantize_(model, keep=["ask*"], scale_rounding="ceil") == ["plain", "gate_proj"]
    assert model.plain.bias is bias
    scale = tw.mx_quantize(weight, "e2m1", scale_rounding="ceil").scale
    assert torch.equal(model.plain.weight_scale, scale)
