"""MX quantisation, dequantisation and products, on random inputs and known answers."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given

import formulas
import tilewright as tw
from backends import (
    BF16,
    FLOATS,
    SUM_ERROR,
    Backend,
    assert_close,
    normal,
    product_error,
    random_shape,
    seeds,
)
from random_mx import FORMATS, length_for, random_mx, scales_far_apart
from tilewright._mx import select_rows

OCP_FORMATS = list(formulas.ELEMENTS)
ROUNDINGS = ["floor", "ceil", "rceil", "even"]
ONES = {"e4m3": 0x38, "e2m1": 0x22}


def wrap(backend, data, scale, format):
    return tw.MXTensor(backend.put(data, np.uint8), backend.put(scale, np.uint8), format)


@given(random=seeds)
def test_quantize_and_dequantize_on_random_shapes_strides_and_dtypes(backend, random):
    dtype, format = FLOATS[random.integers(3)], str(random.choice(OCP_FORMATS))
    shape = (*random_shape(random, [0, 1, 2]), int(random.choice([0, 1, 31, 32, 77, 600])))
    spread = 6 if dtype == np.float16 else 100
    values = random.standard_normal(shape) * 2.0 ** random.integers(
        -spread, spread, (*shape[:-1], 1)
    )
    x, rounding = values.astype(dtype), str(random.choice(ROUNDINGS))
    data, scale = formulas.mx_quantize(x, format, rounding)

    def quantize():
        return tw.mx_quantize(backend.strided(x, random), format, scale_rounding=rounding)

    np.testing.assert_array_equal(
        backend.on_any_threads(lambda: quantize().data), data, strict=True
    )
    np.testing.assert_array_equal(
        backend.on_any_threads(lambda: quantize().scale), scale, strict=True
    )
    assert quantize().shape == shape
    got = backend.on_any_threads(lambda: tw.mx_dequantize(quantize(), dtype=dtype))
    want = formulas.mx_dequantize(data, scale, format, shape[-1]).astype(dtype)
    assert (got.dtype, got.shape, got.tobytes()) == (dtype, shape, want.tobytes())


@given(random=seeds)
def test_matmul_on_random_shapes_strides_and_dtypes(backend, random):
    rows = random_shape(random, [0, 1, 2], 12)
    n, k = int(random.choice([1, 13, 200])), int(random.choice([0, 1, 33, 96, 700]))
    a_format, b_format = random.choice(FORMATS, 2)
    k = length_for(k, a_format, b_format)
    b, b_values = random_mx(backend, random, (n, k), b_format)
    a, a_values = random_mx(backend, random, (*rows, k), a_format)
    if random.random() < 0.5:
        a_values = normal(random, (*rows, k), FLOATS[random.integers(3)])
        a = backend.strided(a_values, random)
    bias, dtype = normal(random, n, FLOATS[random.integers(3)]), FLOATS[random.integers(3)]

    got = backend.on_any_threads(lambda: tw.mx_matmul(a, b))
    error = product_error(k) if backend.is_gpu else SUM_ERROR
    assert_close(got, *formulas.matmul(a_values, b_values), np.float32, error)
    out = backend.poisoned((*rows, n), dtype, random)
    assert tw.mx_matmul(a, b, bias=backend.strided(bias, random), out=out) is out
    assert_close(backend.get(out), *formulas.matmul(a_values, b_values, bias), dtype, error)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("a_format", ["e4m3", "nvfp4"])
def test_fast_stays_within_a_hundredth_on_gaussian_data(backend, a_format, format):
    random = np.random.default_rng(0)
    a, a_values = random_mx(backend, random, (128, 1024), a_format)
    b, b_values = random_mx(backend, random, (256, 1024), format)
    got, want = backend.get(tw.mx_matmul(a, b, precision="fast")), a_values @ b_values.T
    assert np.linalg.norm(got - want) <= 1e-2 * np.linalg.norm(want)


@pytest.mark.parametrize("format", ["e2m1", "nvfp4"])
@pytest.mark.parametrize("m", [1, 4, 5, 16, 17, 20, 21, 32, 33, 130])
def test_on_a_cpu_fast_moves_activations_a_little_and_keeps_every_weight(backend, m, format):
    """Where a block's activations are large its weights are small, so that every block counts."""
    if backend.is_gpu:
        pytest.skip("a GPU has a bound of its own")
    random = np.random.default_rng(m)
    b, b_values = scales_far_apart(backend, random, (3, 37, 400), format)
    block = 16 if format == "nvfp4" else 32
    sizes = 254 * formulas.fast_moves(b_values[1, random.integers(37, size=m)], format)
    a = (normal(random, (m, 400), "f") / sizes).astype(FLOATS[random.choice([0, 2])])
    a[0, block:] = 0  # the first block alone must give this row
    want, magnitude = formulas.matmul(a, b_values[1])
    allowed = formulas.fast_moves(a, format) @ np.abs(b_values[1]).T + SUM_ERROR * magnitude
    x, offsets = backend.put(a), backend.put([0, 0, m, m])
    for call in (
        lambda: tw.mx_matmul(x, select_rows(b, 1), precision="fast"),
        lambda: tw.mx_grouped_matmul(x, b, offsets, precision="fast"),
    ):
        assert (np.abs(backend.on_any_threads(call) - want) <= allowed).all()


@pytest.mark.parametrize("m", [1, 20])
class TestKnownProducts:
    def test_each_block_has_its_own_scale(self, backend, m):
        a = wrap(backend, [[ONES["e4m3"]] * 64] * m, [[127, 130]] * m, "e4m3")
        b = wrap(backend, [[ONES["e2m1"]] * 32], [[127, 127]], "e2m1")
        assert backend.list(tw.mx_matmul(a, b)) == [[288]] * m

    @pytest.mark.parametrize("k", [96, 77])
    def test_memory_around_the_tensors_is_ignored(self, backend, m, k):
        def surrounded(rows, length, value):
            storage = np.pad(np.full((rows, length), value, np.uint8), 64, constant_values=0xFF)
            return backend.put(storage)[64:-64, 64:-64]

        a = tw.MXTensor(surrounded(m, k, ONES["e4m3"]), surrounded(m, 3, 127), "e4m3")
        data = surrounded(2, (k + 1) // 2, ONES["e2m1"])
        data[:, -1] = 0xF2 if k % 2 else 0x22
        b = tw.MXTensor(data, surrounded(2, 3, 127), "e2m1", k=k)
        assert backend.list(tw.mx_matmul(a, b)) == [[k, k]] * m

    def test_a_padding_nibble_cannot_overflow_into_nan(self, backend, m):
        b = tw.MXTensor(
            backend.put([[0x72]], np.uint8), backend.put([[254]], np.uint8), "e2m1", k=1
        )
        assert backend.list(tw.mx_matmul(backend.put([[0.5]] * m, "f"), b)) == [[2.0**126]] * m

    def test_nan_reaches_exactly_the_outputs_that_use_it(self, backend, m):
        codes = np.full((m + 1, 64), ONES["e4m3"])
        codes[m, 40] = 0x7F
        a = wrap(backend, codes, np.full((m + 1, 2), 127), "e4m3")
        b = wrap(
            backend, np.full((3, 32), ONES["e2m1"]), [[127, 127], [255, 127], [127, 127]], "e2m1"
        )
        want = [[64, np.nan, 64]] * m + [[np.nan] * 3]
        np.testing.assert_array_equal(backend.get(tw.mx_matmul(a, b)), want)


@pytest.mark.parametrize("format", ONES)
def test_dequantize_at_the_extreme_scales(backend, format):
    values = backend.get(
        tw.mx_dequantize(wrap(backend, [[ONES[format]]] * 2, [[0], [255]], format))
    )
    np.testing.assert_array_equal(values[:, 0], [2.0**-127, np.nan])


def test_dequantize_keeps_the_sign_of_zero(backend):
    values = backend.get(tw.mx_dequantize(wrap(backend, [0x10, 0x98], [127], "e2m1")))
    assert values.tobytes() == np.array([0.0, 0.5, -0.0, -0.5], np.float32).tobytes()


def test_quantize_rounds_ties_to_even(backend):
    x = backend.put([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.25000006], np.float32)
    t = tw.mx_quantize(x, "e2m1")
    assert backend.list(t.scale) == [127]
    assert backend.list(tw.mx_dequantize(t)) == [0, 1, 1, 2, 2, 4, 4, 0.5]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("rounding", "scales"),
    [
        ("floor", [127, 127, 127, 127]),
        ("ceil", [127, 128, 128, 128]),
        ("rceil", [127, 127, 128, 128]),
        ("even", [127, 127, 127, 128]),
    ],
)
def test_scale_roundings(backend, dtype, rounding, scales):
    x = backend.put([[4], [5], [6.5], [7], [0], [np.inf], [np.nan]], dtype)
    t = tw.mx_quantize(x, "e2m1", scale_rounding=rounding)
    assert backend.get(t.scale)[:, 0].tolist() == [*scales, 0, 255, 255]


def test_bytes_may_come_in_the_frameworks_own_dtypes():
    x = normal(np.random.default_rng(0), (3, 64), np.float32)
    for format, dtype in [
        ("e4m3", torch.float8_e4m3fn),
        ("e5m2", torch.float8_e5m2),
        ("e2m1", torch.float4_e2m1fn_x2),
        ("e2m1", torch.int8),
    ]:
        t = tw.mx_quantize(torch.from_numpy(x), format)
        typed = tw.MXTensor(t.data.view(dtype), t.scale.view(torch.float8_e8m0fnu), format)
        assert torch.equal(tw.mx_dequantize(typed), tw.mx_dequantize(t))
    t = tw.mx_quantize(x, "e4m3")
    typed = tw.MXTensor(
        t.data.view(ml_dtypes.float8_e4m3fn), t.scale.view(ml_dtypes.float8_e8m0fnu), "e4m3"
    )
    np.testing.assert_array_equal(tw.mx_dequantize(typed), tw.mx_dequantize(t))


@pytest.mark.parametrize("dtype", ["bfloat16", BF16, ml_dtypes.bfloat16, torch.bfloat16], ids=repr)
def test_a_dtype_may_be_named_in_any_way(kind, dtype):
    t = tw.mx_quantize(kind.put([[1, 2]], "f"), "e2m1")
    assert kind.get(tw.mx_dequantize(t, dtype=dtype)).dtype == BF16
    assert kind.get(tw.mx_matmul(t, t, out_dtype=dtype)).dtype == BF16


def test_mx_tensor_wraps_without_copying_and_pickles():
    data, scale = np.full((2, 3), 0x22, np.uint8), np.full((2, 1), 127, np.uint8)
    t = tw.MXTensor(data, scale, "e2m1", k=5)
    assert t.data is data
    assert t.scale is scale
    assert repr(t) == "MXTensor(format='e2m1', shape=(2, 5))"
    assert tw.mx_dequantize(pickle.loads(pickle.dumps(t))).tolist() == [[1] * 5] * 2


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize("present", [np.asarray, reversed_in_memory, read_only, np.asfortranarray])
@pytest.mark.parametrize(
    ("format", "k", "data_dtype", "scale_dtype"),
    [
        ("e2m1", 77, np.uint8, np.uint8),
        ("e2m1", 1, np.int8, np.int8),
        ("e2m1", 0, np.uint8, np.uint8),
        ("e4m3", 40, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu),
        ("e5m2", 32, ml_dtypes.float8_e5m2, np.uint8),
    ],
)
def test_to_makes_tensors_of_any_arrays(device, present, format, k, data_dtype, scale_dtype):
    target = device if device.is_gpu else Backend("cpu")
    parts = formulas.mx_quantize(normal(np.random.default_rng(0), (3, k), "f"), format, "floor")
    data, scale = present(parts[0].view(data_dtype)), present(parts[1].view(scale_dtype))
    moved = tw.MXTensor(data, scale, format, k=k).to(target.name)
    assert (moved.format, moved.shape) == (format, (3, k))
    assert (target.get(moved.data).dtype, target.get(moved.scale).dtype) == (
        data_dtype,
        scale_dtype,
    )
    want = formulas.mx_dequantize(*parts, format, k).tolist()
    assert target.list(tw.mx_dequantize(moved)) == want
    assert Backend("cpu").list(tw.mx_dequantize(moved.to("cpu"))) == want


def test_to_keeps_pytorchs_dtypes_and_copies_only_between_devices(device):
    target = device if device.is_gpu else Backend("cpu")
    codes = np.random.default_rng(0).integers(0, 256, (3, 32), np.uint8)
    data = torch.from_numpy(codes).view(torch.float4_e2m1fn_x2)[:, ::2]
    scale = torch.ones(1, 1, dtype=torch.float8_e8m0fnu).expand(3, 1)
    moved = tw.MXTensor(data, scale, "e2m1").to(torch.device(target.name))
    assert (moved.data.dtype, moved.scale.dtype) == (data.dtype, scale.dtype)
    want = formulas.mx_dequantize(codes[:, ::2], np.full((3, 1), 127, np.uint8), "e2m1", 32)
    assert target.list(tw.mx_dequantize(moved)) == want.tolist()
    assert moved.to(target.name).data.data_ptr() == moved.data.data_ptr()
