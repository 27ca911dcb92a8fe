"""The search for scales and GPTQ, against the published algorithm in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import _core
from tilewright._formats import FORMATS
from tilewright._rounding import Feedback, fit_matrix, round_weight

ELEMENTS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "nvfp4": ml_dtypes.float4_e2m1fn,
}


def nearest(values, scales, format):
    top = float(ml_dtypes.finfo(ELEMENTS[format]).max)
    return np.clip(values / scales, -top, top).astype(ELEMENTS[format]).astype("f8") * scales


def block_scales(packed):
    if packed.format != "nvfp4":
        return 2.0 ** (packed.scale.astype("f8") - 127)
    return packed.scale.view(ml_dtypes.float8_e4m3fn).astype("f8") * packed.tensor_scale


def published_gptq(weight, hessian, order, scales, format):
    """Moves each column's error into the later ones, through the inverse Hessian."""
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    w = weight.astype("f8")[:, order]
    for i, column in enumerate(order):
        rounded = nearest(w[:, i], scales[:, column // FORMATS[format].block], format)
        w[:, i:] -= np.outer((w[:, i] - rounded) / upper[i, i], upper[i, i:])
        w[:, i] = rounded
    return w[:, order.argsort()]


def problem(random, format, n=45, k=96):
    block = FORMATS[format].block
    inputs = random.standard_normal((400, k)) @ (np.eye(k) + random.standard_normal((k, k)) / 6)
    hessian = inputs.T @ inputs / 400
    order = np.concatenate(
        [b * block + random.permutation(block) for b in random.permutation(k // block)]
    )
    factor = np.linalg.cholesky(hessian[order[::-1]][:, order[::-1]]).T[::-1, ::-1].astype("f4")
    factor[np.triu_indices(k, 1)] = np.nan
    return random.standard_normal((n, k), "f4") / 50, hessian, Feedback(order, factor)


@pytest.fixture
def on_cpu(backend):
    if backend.is_gpu:
        pytest.skip("it runs on the CPU alone")


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("format", ELEMENTS)
def test_feedback_makes_the_choices_of_gptq(format):
    weight, hessian, feedback = problem(np.random.default_rng(0), format)
    plain = round_weight(weight, format, "rceil")
    packed = fit_matrix(weight, format, plain.tensor_scale, feedback)
    got = tw.mx_dequantize(packed)
    want = published_gptq(weight, hessian, feedback.order, block_scales(packed), format)
    assert (got == want).all(1).mean() > 0.95  # A near tie sends the rest of a row another way.

    def output_error(values):
        return np.einsum("ni,ij,nj->", values - weight, hessian, values - weight)

    assert output_error(got) < 0.6 * output_error(tw.mx_dequantize(plain))


@pytest.mark.usefixtures("on_cpu")
def test_the_search_comes_close_to_the_best_of_all_scales():
    weight = np.random.default_rng(1).standard_t(5, (37, 160)).astype("f4")
    packed = round_weight(weight, "nvfp4", "even")
    got = tw.mx_dequantize(packed)
    assert np.array_equal(got, nearest(weight, block_scales(packed).repeat(16, 1), "nvfp4"))

    every = np.arange(1, 127, dtype="u1").view(ml_dtypes.float8_e4m3fn).astype("f8")
    scales, blocks = every[:, None, None] * packed.tensor_scale, weight.reshape(-1, 16)
    least = np.square(nearest(blocks, scales, "nvfp4") - blocks).sum(2).min(0).sum()
    usual = np.square(tw.mx_dequantize(tw.mx_quantize(weight, "nvfp4")) - weight).sum()
    assert np.square(got - weight).sum() < min(1.01 * least, 0.85 * usual)


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_the_size_of_the_weights_moves_only_the_tensor_scale(size):
    weight = np.random.default_rng(2).standard_normal((5, 64), "f4")
    usual, moved = (round_weight(weight * np.float32(s), "nvfp4", "even") for s in (1, size))
    assert np.array_equal(tw.mx_dequantize(moved), tw.mx_dequantize(usual) * np.float32(size))


def test_pieces_under_one_largest_magnitude_make_the_whole():
    torch.manual_seed(3)
    weight = (torch.randn(2, 40, 32) * torch.tensor([1, 100])[:, None, None]).bfloat16()
    whole = tw.mx_dequantize(round_weight(weight, "nvfp4", "even"))
    for matrix, want in zip(weight, whole, strict=True):
        largest = float(matrix.abs().max())
        pieces = [round_weight(rows, "nvfp4", "even", largest=largest) for rows in matrix.split(7)]
        assert torch.equal(torch.cat([tw.mx_dequantize(piece) for piece in pieces]), want)


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("special", [np.nan, -np.inf])
def test_zeros_stay_zeros_and_a_bad_value_spoils_its_block(format, special):
    weight = np.zeros((2, 64), "f4")
    weight[1, 63] = special
    tensor_scale = np.ones(1, "f4") if format == "nvfp4" else None
    got = tw.mx_dequantize(fit_matrix(weight, format, tensor_scale))
    spoilt = np.zeros((2, 64), bool)
    spoilt[1, -FORMATS[format].block :] = True
    assert np.array_equal(got, np.where(spoilt, np.nan, 0), equal_nan=True)


@pytest.mark.parametrize(("position", "column"), [(3, -1), (3, 32), (3, 2), (3, 16)])
def test_a_bad_order_is_refused(position, column):
    order = np.arange(32)
    order[position] = column
    with pytest.raises(ValueError, match=f"got {column} at position {position}"):
        _core.mx_fit(np.ones((1, 32), "f4"), "nvfp4", (order, np.eye(32, dtype="f4")))
