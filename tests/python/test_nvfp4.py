"""What is special to NVFP4: its quantiser and its tensor scale.

The products' random tests, in test_mx.py and beside it, draw this format along with the others.
"""

import pickle
import re
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given

import formulas
import tilewright as tw
import tilewright.torch
from backends import FLOATS, Backend, normal, random_shape, seeds
from random_mx import FORMATS, random_mx
from tilewright import _formats
from tilewright._experts import mx_experts

ONE, TWO = 0x38, 0x40  # as e4m3


def ones(backend, *rows, k=32):
    """The data and the block scales of a tensor of ones."""
    data = backend.put(np.full((*rows, k // 2), 0x22), np.uint8)
    return data, backend.put(np.full((*rows, -(-k // 16)), ONE), np.uint8)


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def test_python_has_the_table_of_formats():
    assert list(_formats.FORMATS) == list(get_args(_formats.Format)) == FORMATS
    assert _formats.FORMATS["nvfp4"] == ("nvfp4", 4, 16, "e4m3", True, False)
    assert _formats.FORMATS["e5m2"] == ("e5m2", 8, 32, "e8m0", False, True)


@given(random=seeds)
def test_each_matrix_is_quantised_with_its_own_tensor_scale(backend, random):
    dtype = FLOATS[random.integers(3)]
    shape = (*random_shape(random, [0, 1, 2, 3], 4), int(random.choice([0, 16, 32, 48, 592])))
    spread = 6 if dtype == np.float16 else 60
    sizes = 2.0 ** random.integers(-spread, spread, shape[:-2] + (1,) * min(len(shape), 2))
    x = (random.standard_normal(shape) * sizes).astype(dtype)
    t = tw.mx_quantize(backend.strided(x, random), "nvfp4")
    assert (t.format, t.shape) == ("nvfp4", shape)
    assert t.tensor_scale.shape == ((*shape[:-2], 1) if len(shape) > 1 else ())
    parts = formulas.nvfp4_quantize(x)
    for got, want in zip((t.data, t.scale, t.tensor_scale), parts, strict=True):
        np.testing.assert_array_equal(backend.get(got), want, strict=True)


@given(random=seeds)
def test_a_tensor_scale_of_any_shape_multiplies_its_rows(backend, random):
    dtype = FLOATS[random.integers(3)]
    shape = (*random_shape(random, [0, 1, 2, 3], 4), int(random.choice([0, 16, 32, 48, 592])))
    t, values = random_mx(backend, random, shape, "nvfp4")
    got = backend.on_any_threads(lambda: tw.mx_dequantize(t, dtype=dtype))
    want = values.astype("f").astype(dtype)
    assert (got.dtype, got.shape, got.tobytes()) == (dtype, shape, want.tobytes())


@pytest.mark.parametrize("m", [1, 20, 40])
def test_a_known_product(backend, m):
    """The rows end in half of a 32, and each block and each row has its own scale."""
    data, _ = ones(backend, 2, k=48)
    scale = backend.put([[ONE, TWO, ONE], [TWO, TWO, 0]], np.uint8)
    b = tw.MXTensor(data, scale, "nvfp4", tensor_scale=backend.put([0.5, 3], "f"))
    a = tw.MXTensor(*ones(backend, m, k=48), "nvfp4", tensor_scale=0.25)
    assert backend.list(tw.mx_matmul(a, b, bias=backend.put([1, 1], "f"))) == [[9, 49]] * m


NUMBERS = [3, 3.0, np.float32(3), np.float64(3), ml_dtypes.bfloat16(3), np.array(3.0)]


@pytest.mark.parametrize("number", NUMBERS, ids=repr)
def test_a_number_becomes_a_float32_beside_the_data(kind, number):
    t = tw.MXTensor(*ones(kind, 2), "nvfp4", tensor_scale=number)
    np.testing.assert_array_equal(kind.get(t.tensor_scale), np.array(3, "f"), strict=True)
    assert kind.list(tw.mx_dequantize(t)) == [[3] * 32] * 2


def test_a_tensor_is_wrapped_as_it_is_and_other_formats_have_none(kind):
    for factors in (kind.put(3, "f"), kind.put([3, 3], "f")):
        t = tw.MXTensor(*ones(kind, 2), "nvfp4", tensor_scale=factors)
        assert t.tensor_scale is factors
        assert kind.list(tw.mx_dequantize(pickle.loads(pickle.dumps(t)))) == [[3] * 32] * 2
    assert tw.mx_quantize(kind.put([1], "f"), "e2m1").tensor_scale is None


def test_a_0_d_tensor_on_the_cpu_follows_the_data(on):
    for device in (on.name, "meta"):
        data, scale = (part.to(device) for part in ones(on, 2))
        t = tw.MXTensor(data, scale, "nvfp4", tensor_scale=torch.tensor(3.0))
        assert t.tensor_scale.device == data.device


def test_the_bytes_may_come_in_pytorchs_own_dtypes(on):
    data, scale = ones(on, 2)
    typed = data.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e4m3fn)
    assert on.list(tw.mx_dequantize(tw.MXTensor(*typed, "nvfp4", tensor_scale=3))) == [[3] * 32] * 2


@given(random=seeds)
def test_to_carries_the_tensor_scale(on, random):
    t, values = random_mx(Backend("numpy"), random, (2, 3, 48), "nvfp4")
    for moved in (t.to(on.name), t.to("cpu").to(on.name)):
        assert moved.tensor_scale.shape == t.tensor_scale.shape
        np.testing.assert_array_equal(on.get(tw.mx_dequantize(moved)), values.astype("f"))
    assert t.to("meta").tensor_scale.is_meta


def test_numpy_weights_pass_through_the_dispatcher():
    b = tw.MXTensor(*ones(Backend("numpy"), 2), "nvfp4", tensor_scale=3.0)
    a = torch.ones(32, requires_grad=True)
    tw.mx_matmul(a, b).sum().backward()
    assert a.grad.tolist() == [6] * 32


@pytest.mark.parametrize("kind_", [float, np.float32, torch.tensor])
def test_a_compiled_function_takes_each_number_that_it_is_given(on, kind_):
    @compiled
    def values(data, scale, number):
        return tw.mx_dequantize(tw.MXTensor(data, scale, "nvfp4", tensor_scale=number))

    for number in (3.0, 0.5, 7.0):
        assert on.list(values(*ones(on, 2), kind_(number))) == [[number] * 32] * 2


@pytest.mark.parametrize("shape", [(32,), (3, 48), (2, 3, 16)])
def test_meta_tensors_get_the_shapes_of_real_ones(shape):
    def described(device):
        t = tw.mx_quantize(torch.ones(shape, device=device), "nvfp4")
        return [(x.shape, x.dtype) for x in (t.data, t.scale, t.tensor_scale, tw.mx_dequantize(t))]

    assert described("meta") == described("cpu")


def wrap(format="nvfp4", k=32, factors=None):
    """From a tensor that says only where to work, to a [2, 3, k] MXTensor."""

    def call(x):
        data, scale = (x.new_zeros(2, 3, width, dtype=torch.uint8) for width in (k // 2, 2))
        return tw.MXTensor(data, scale, format, tensor_scale=factors and factors(x))

    return call


ROWS = "must broadcast to [2, 3], the rows of data [2, 3, 16], got"
MISTAKES = {
    "MXTensor: tensor_scale must be given for nvfp4": wrap(),
    "MXTensor: tensor_scale must not be given for e2m1": wrap("e2m1", factors=lambda x: 1.0),
    f"MXTensor: tensor_scale {ROWS} [2]": wrap(factors=lambda x: x.new_ones(2)),
    f"MXTensor: tensor_scale {ROWS} [2, 1, 1]": wrap(factors=lambda x: x.new_ones(2, 1, 1)),
    "MXTensor: tensor_scale must have dtype float32, got bfloat16": wrap(
        factors=lambda x: x.new_ones(1).bfloat16()
    ),
    "MXTensor: tensor_scale must be a NumPy array or a PyTorch tensor, got list": wrap(
        factors=lambda x: [1.0]
    ),
    "MXTensor: k must be a multiple of 16 for nvfp4, got 24": wrap(k=24, factors=lambda x: 1.0),
    "mx_quantize: the last axis of x must be a multiple of 16 for nvfp4, got shape [2, 24]": (
        lambda x: tw.mx_quantize(x.new_ones(2, 24), "nvfp4")
    ),
    "MXTensor: format must be one of 'e4m3', 'e5m2', 'e2m1', 'nvfp4', got 'fp4'": wrap("fp4"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_has_one_message_however_the_call_runs(on, message):
    call, x, errors = MISTAKES[message], on.zeros(1, "f"), (TypeError, ValueError)
    for function, given_x in [
        (call, x),
        (call, x.to("meta")),
        (compiled(call, fullgraph=False), x),
    ]:
        with pytest.raises(errors, match=f"^{re.escape(message)}"):
            function(given_x)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=re.escape(message)):  # PyTorch wraps it
        compiled(call)(x)


def test_a_complex_number_is_no_tensor_scale(kind):
    with pytest.raises(TypeError, match="tensor_scale must have dtype float32, got complex64"):
        tw.MXTensor(*ones(kind, 2), "nvfp4", tensor_scale=np.complex64(1))


def test_a_tensor_scale_that_is_still_on_the_meta_device_is_refused(on):
    b = tw.MXTensor(*ones(on, 2), "nvfp4", tensor_scale=torch.ones((), device="meta"))
    with pytest.raises(ValueError, match=r"mx_matmul: b_tensor_scale must be on \S+, got meta"):
        tw.mx_matmul(on.zeros(32, "f"), b)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_tensor_scale_never_loses_its_gradient_silently(on, shape):
    factor = torch.ones(shape, requires_grad=True)

    def packed(*rows):
        return tw.MXTensor(*ones(Backend("cpu"), *rows), "nvfp4", tensor_scale=factor).to(on.name)

    x, index = on.put(np.ones((2, 32)), "f"), on.put([[0], [0]])
    frozen = tw.mx_quantize(on.put(np.ones((1, 32, 32)), "f"), "nvfp4")
    for call in [
        lambda: tw.mx_dequantize(packed(2)),
        lambda: tw.mx_matmul(x, packed(3)),
        lambda: tw.mx_matmul(packed(2), tw.mx_quantize(x, "e2m1")),
        lambda: tw.mx_grouped_matmul(x, packed(1, 3), on.put([0, 2])),
        lambda: mx_experts(x, index, x[:, :1], frozen, packed(1, 32), frozen),
    ]:
        with pytest.raises(NotImplementedError, match=r"has no derivative for .*tensor_scale"):
            call().sum().backward()
        with torch.no_grad():
            assert not call().requires_grad


def test_autocast_leaves_the_tensor_scale_alone(on):
    x = on.put(normal(np.random.default_rng(0), (5, 48), "f")).requires_grad_()

    def product():
        return tw.mx_matmul(x, tw.mx_quantize(x.detach(), "nvfp4"))

    want = product()
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(product(), want)
        assert torch.equal(compiled(product)(), want)
        with pytest.raises(TypeError, match="tensor_scale must have dtype float32, got bfloat16"):
            tw.MXTensor(*ones(on, 2), "nvfp4", tensor_scale=x.detach()[0, 0].bfloat16())
