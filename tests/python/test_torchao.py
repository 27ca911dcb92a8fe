"""`mx_quantize` gives the same bytes as torchao."""

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

import tilewright as tw

DTYPES = {"e2m1": torch.float4_e2m1fn_x2, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def blocks(dtype):
    """Gaussian at many scales; every bfloat16 mantissa as a block's largest, and as a tie; zeros.

    Left out, as docs/checkpoints.md explains: Inf, NaN, and blocks whose scale byte is 0."""
    torch.manual_seed(0)
    gaussian = torch.randn(2000, 32) * torch.randint(-100, 100, (2000, 1)).exp2()
    mantissas = 1 + torch.arange(128).repeat(8)[:, None] / 128
    ties = torch.randint(-64, 65, (1024, 31)) / 64
    return torch.cat([gaussian, torch.cat([mantissas, ties], 1), torch.zeros(2, 32)]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("format", DTYPES)
def test_mx_quantize_gives_the_same_bytes(format, rounding, dtype):
    x = blocks(dtype).reshape(-1, 64)
    scale, data = to_mx(x, DTYPES[format], 32, ScaleCalculationMode(rounding))
    ours = tw.mx_quantize(x, format, scale_rounding=rounding)
    torch.testing.assert_close(ours.scale, scale.view(torch.uint8), rtol=0, atol=0)
    torch.testing.assert_close(ours.data, data.view(torch.uint8), rtol=0, atol=0)
