"""NVFP4 beside compressed-tensors and torchao: the same bytes, and the same values from them."""

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import tilewright as tw

SCHEME = preset_name_to_scheme("NVFP4A16", ["Linear"])
COMPRESSOR = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
E4M3 = torch.float8_e4m3fn

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


def compress(weight):
    """What compressed-tensors stores for a matrix, from the extremes in the weight's own dtype."""
    blocks = weight.unflatten(-1, (-1, 16))
    global_scale = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), SCHEME.weights, global_scale)
    # A module keeps its block scales in the dtype of its weight.
    state = {"weight": weight, "weight_scale": scale.to(weight.dtype)}
    return COMPRESSOR.compress(state | {"weight_global_scale": global_scale}, SCHEME)


def assert_bytes_of(theirs, ours):
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(ours.tensor_scale, 1 / theirs["weight_global_scale"], **exactly)
    torch.testing.assert_close(ours.scale, theirs["weight_scale"].view(torch.uint8), **exactly)
    torch.testing.assert_close(ours.data, theirs["weight_packed"], **exactly)


def random_matrix(seed, largest):
    """Its blocks' sizes reach down to where their scales are subnormal, and then zero."""
    torch.manual_seed(seed)
    drops = torch.randint(24, (64, 17, 1)) * torch.randint(2, (64, 17, 1))
    x = (torch.randn(64, 17, 16, dtype=torch.float64) * 0.5**drops).flatten(1)
    return x / x.abs().max() * largest


@each_dtype
def test_mx_quantize_gives_the_bytes_of_compressed_tensors(dtype):
    low, high = (-4.5, 15.9) if dtype == torch.float16 else (-116, 127.9)
    for seed, exponent in enumerate(np.linspace(low, high, 80)):
        x = random_matrix(seed, 2.0**exponent).to(dtype)
        assert_bytes_of(compress(x), tw.mx_quantize(x, "nvfp4"))


@each_dtype
@pytest.mark.parametrize("largest", [2688 / 1024, 3, 5.3])
def test_ties_and_zeros_go_as_in_compressed_tensors(dtype, largest):
    """Every block has its scale's ties, and the values next to them, with both signs."""
    global_scale = generate_gparam(*torch.tensor([0, largest], dtype=dtype))
    steps = torch.arange(1, 0x7F).byte().view(E4M3).float()[:, None] / global_scale
    ties = torch.tensor([6, 0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    blocks = (steps * torch.cat([ties, -ties[1:-1]])).to(dtype)
    neighbours = [blocks.nextafter(torch.tensor(way, dtype=dtype)) for way in (-np.inf, np.inf)]
    x = torch.cat([blocks, *neighbours, torch.zeros(1, 16, dtype=dtype)]).clamp(-largest, largest)
    x = torch.cat([x, -x, torch.full((1, 16), largest, dtype=dtype)])
    assert_bytes_of(compress(x), tw.mx_quantize(x, "nvfp4"))


@each_dtype
def test_each_matrix_of_a_stack_is_quantised_alone(dtype):
    stack = torch.stack([random_matrix(0, size) for size in (0.1, 0, 70)]).to(dtype)
    ours = tw.mx_quantize(stack, "nvfp4")
    for i, matrix in enumerate(stack):
        own = tw.MXTensor(ours.data[i], ours.scale[i], "nvfp4", tensor_scale=ours.tensor_scale[i])
        assert_bytes_of(compress(matrix), own)


@pytest.mark.parametrize("largest", [0.04, 1e-3, 65504])
def test_float16_is_taken_as_float32_where_the_library_would_lose_it(largest):
    """Its global scale overflows for small matrices, and brings the largest value back as Inf."""
    x = random_matrix(0, largest).half()
    global_scale = compress(x)["weight_global_scale"]
    assert global_scale == 1 or (2688 / global_scale).half().isinf()
    assert_bytes_of(compress(x.float()), tw.mx_quantize(x, "nvfp4"))


def places_apart(a, b):
    bits = {4: torch.int32, 2: torch.int16}[a.element_size()]
    return (a.view(bits).long() - b.view(bits).long()).abs().max().item()


@each_dtype
def test_a_file_of_compressed_tensors_has_the_values_that_it_decodes(tmp_path, dtype):
    """It divides each block's scale by the global one, where we multiply by the reciprocal."""
    states = {f"{i}.": compress(random_matrix(i, 0.1 + i / 7).to(dtype)) for i in range(20)}
    stored = {stem + key: part for stem, state in states.items() for key, part in state.items()}
    save_file(stored, tmp_path / "model.safetensors")
    loaded = tw.load_mx(tmp_path)
    for stem, state in states.items():
        ours = loaded[f"{stem}weight"].to("cpu")
        codes = unpack_fp4_from_uint8(state["weight_packed"], *ours.shape, torch.float32)
        scales = {"scale": state["weight_scale"].float(), "args": SCHEME.weights}
        theirs = dequantize(codes, **scales, global_scale=state["weight_global_scale"])
        assert places_apart(tw.mx_dequantize(ours), theirs) <= 2
        theirs = COMPRESSOR.decompress(state, SCHEME)["weight"]
        assert places_apart(tw.mx_dequantize(ours, dtype=theirs.dtype), theirs) <= 1


@pytest.mark.parametrize(("tensor_scale", "places"), [(2.0**-9, 0), (1 / 3, 1), (7.7e-5, 1)])
def test_every_code_and_scale_has_the_value_that_torchao_decodes(tensor_scale, places):
    """It rounds the product of the two scales first, where we round only once."""
    data = torch.arange(256).byte().repeat(0x7F, 1)
    scale = torch.arange(0x7F).byte()[:, None].repeat(1, 32).view(E4M3)
    factor = torch.tensor(tensor_scale)
    theirs = NVFP4Tensor(data, scale, 16, torch.float32, factor).dequantize()
    ours = tw.mx_dequantize(tw.MXTensor(data, scale, "nvfp4", tensor_scale=factor))
    assert places_apart(ours, theirs) <= places
