"""`tilewright compare`, and the measures of quality that it shares with `tilewright quantize`."""

import math

import pytest
import torch
from torch.nn import functional

from tilewright.torch._quality import QualityMeter


def test_the_meter_weighs_every_position_alike():
    torch.manual_seed(0)
    shapes = [(2, 129), (64,), (1, 5)]
    tokens = [torch.randint(50, shape) for shape in shapes]
    original = [3 * torch.randn(*shape, 50) for shape in shapes]
    quantized = [(logits + torch.randn_like(logits)).bfloat16() for logits in original]
    meter = QualityMeter()
    for window in zip(original, quantized, tokens, strict=True):
        meter.add(*window)
    got = meter.result()

    def rows(windows):
        return torch.cat([logits.reshape(-1, 50) for logits in windows]).double()

    def perplexity(windows):
        targets = torch.cat([t[..., 1:].flatten() for t in tokens])
        return functional.cross_entropy(rows(w[..., :-1, :] for w in windows), targets).exp().item()

    p, q = rows(original).log_softmax(-1), rows(quantized).log_softmax(-1)
    divergence = functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert got.tokens == 327
    assert got.kl_divergence == pytest.approx(divergence.item(), 1e-5)
    assert got.equal_top_tokens == (p.argmax(-1) == q.argmax(-1)).sum().item() / 327
    assert got.original_perplexity == pytest.approx(perplexity(original), 1e-5)
    assert got.quantized_perplexity == pytest.approx(perplexity(quantized), 1e-5)


def test_a_token_that_both_models_rule_out_adds_no_divergence():
    original = torch.tensor([0.5, 0.5, 0]).log().expand(2, 3)
    quantized = torch.tensor([0.25, 0.75, 0]).log().expand(2, 3)
    meter = QualityMeter()
    meter.add(original, quantized, torch.tensor([1, 0]))
    assert meter.result().kl_divergence == pytest.approx(math.log(4 / 3) / 2, 1e-5)
    assert meter.result().quantized_perplexity == pytest.approx(4, 1e-5)
