"""`tilewright compare`, and the measures of quality that it shares with `tilewright quantize`."""

import json
import math
import shutil

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

import small_models
from tilewright.torch._models import comparison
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


def save_tokenizer(folder, order=range(small_models.VOCABULARY)):
    words = Tokenizer(models.WordLevel({f"w{word}": i for i, word in enumerate(order)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """A GPT-2 with a context of 32 tokens, its packed form, and a dense twin of that."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparison, "ROUNDS", 1)
    monkeypatch.setattr(comparison, "TOKENS", 100)
    model = small_models.dense_model("gpt2")
    model.save_pretrained("original")
    save_tokenizer("original")
    small_models.save_with_twin(model, tmp_path / "packed", tmp_path / "twin")
    return tmp_path / "original", tmp_path / "packed"


def report_of(cli, *arguments):
    status, out, err = cli("compare", *arguments, "--json")
    assert status == 0, err
    return json.loads(out), err


@pytest.mark.parametrize("length", [65, 150])
@torch.no_grad()
def test_it_measures_the_start_of_a_text_in_windows_of_the_context(pair, cli, tmp_path, length):
    tokens = torch.randint(small_models.VOCABULARY, (length,))
    text = tmp_path / "text.txt"
    text.write_text("\r\n".join(f"w{token}" for token in tokens), "utf-8-sig")
    report, err = report_of(cli, *pair, "--text", text)

    meter, both = QualityMeter(), [small_models.load_dense(name) for name in ("original", "twin")]
    for window in tokens[:100].split(32):
        meter.add(*(model(window[None]).logits[0] for model in both), window)
    assert report["quality"] == pytest.approx(vars(meter.result()), 1e-3)
    assert report["quality"]["kl_divergence"] > 1e-3
    assert ("only 65 of the usual 100 tokens" in err) == (length == 65)
    sizes = [(folder / "model.safetensors").stat().st_size for folder in pair]
    assert [report["original_bytes"], report["quantized_bytes"]] == sizes
    assert (report["prompt"]["tokens"], report["decoding"]["tokens"]) == (32, 16)


def test_without_a_text_the_original_samples_the_same_one_each_time(pair, cli):
    quality = report_of(cli, *pair)[0]["quality"]
    assert quality["tokens"] == 96
    assert quality["original_perplexity"] < small_models.VOCABULARY / 2  # unlike random tokens
    torch.manual_seed(5)
    status, out, err = cli("compare", *pair)
    assert status == 0
    assert "sampling text" in err
    assert f"{quality['kl_divergence']:.4f}" in out
    assert "decoding, tokens/s" in out


def _another_tokenizer(original, packed):
    save_tokenizer(packed, reversed(range(small_models.VOCABULARY)))


def _swapped(original, packed):
    shutil.copy(packed / "config.json", original)


def _without_a_tokenizer(original, packed):
    for file in original.glob("token*"):
        file.unlink()


def _without_a_weight(original, packed):
    tensors = small_models.read(original)
    del tensors["transformer.ln_f.bias"]
    small_models.write(original, tensors)


def _with_config(**changes):
    return lambda original, packed: small_models.edit_config(original, **changes)


@pytest.mark.parametrize(
    ("spoil", "text", "message"),
    [
        (_with_config(vocab_size=97), b"w4 w5", "different vocabularies (97 tokens and 96)"),
        (_another_tokenizer, b"w4 w5", "number the tokens differently"),
        (_with_config(architectures=["GPT2Model"]), b"w4 w5", "GPT2Model is not a causal"),
        (_swapped, b"w4 w5", "the original comes first"),
        (_without_a_tokenizer, b"w4 w5", "has no tokenizer"),
        (_without_a_weight, b"w4 w5", "lacks 'transformer.ln_f.bias'"),
        (_with_config(), b"w4", "at least 2 tokens, got 1"),
        (_with_config(), b" \n", "holds no text"),
        (_with_config(), "w4 w5".encode("utf-16"), "is not UTF-8"),
        (_with_config(), "w4 w5".encode("utf-16-le"), "is not UTF-8"),
    ],
)
def test_it_says_why_it_cannot_compare(pair, cli, tmp_path, spoil, text, message):
    spoil(*pair)
    (tmp_path / "text.txt").write_bytes(text)
    status, out, err = cli("compare", *pair, "--text", "text.txt")
    assert (status, out) == (2, "")
    assert message in err
