"""Calibration, in memory and through the command: it must beat plain rounding on unseen inputs."""

import copy
import json
import re

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

import tilewright as tw
from extras import needs
from small_models import TOKENS, VOCABULARY, dense_model, logits
from tilewright.cli import main
from tilewright.torch import MXLinear, from_pretrained, quantize_
from tilewright.torch._models.calibration import samples
from tiny_models import tiny_model


@pytest.fixture(autouse=True)
def _short_texts(monkeypatch):
    monkeypatch.setattr(samples, "TOKENS", 16)


def random_tokens(texts, seed):
    return torch.randint(VOCABULARY, (texts, 16), generator=torch.Generator().manual_seed(seed))


def narrow_model(kind, **settings):
    """As in a trained model, the activations favour a few directions, which GPTQ can exploit."""
    model = dense_model(kind, **settings)
    table = model.get_input_embeddings().weight.detach()
    table.copy_(torch.randn(len(table), 6) @ torch.randn(6, table.shape[1]) / 2 + table / 2)
    return model


@torch.no_grad()
def error(model, original, inputs):
    got, want = (getattr(out, "logits", out) for out in (model(inputs), original(inputs)))
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).median().item()


def quantized(original, **options):
    model = copy.deepcopy(original)
    quantize_(model, **options)
    return model


def same_state(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def formats(model):
    return {name: m.weight.format for name, m in model.named_modules() if isinstance(m, MXLinear)}


def run(capsys, *arguments):
    status = main(["quantize", *map(str, arguments), "--json"])
    out, err = capsys.readouterr()
    return json.loads(out) if status == 0 else err


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def write_text(file, tokens):
    file.write_text(" ".join(f"w{token}" for token in tokens.flatten().tolist()))
    return file


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", "nvfp4"), ("gpt2", "mxfp8"), ("mixtral", "nvfp4"), ("gpt_oss", "mxfp4")],
)
def test_a_calibrated_model_is_closer_and_reloads(kind, format, tmp_path):
    original = narrow_model(kind)
    plain, model = (quantized(original, format=format, calibrate=c) for c in (False, True))
    unseen = random_tokens(32, 1)
    assert error(model, original, unseen) < 0.8 * error(plain, original, unseen)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_packed_head_is_calibrated_too(is_tied):
    original = narrow_model("llama", tie_word_embeddings=is_tied)
    options = {"format": "mxfp8", "embeddings": True}
    models = [quantized(original, calibrate=c, **options) for c in (False, random_tokens(64, 0))]
    with torch.no_grad():
        hidden = original.model(random_tokens(32, 1)).last_hidden_state
    plain, calibrated = (error(model.lm_head, original.lm_head, hidden) for model in models)
    assert calibrated < 0.85 * plain


def test_it_is_seeded_and_leaves_all_else_alone():
    original = narrow_model("llama", attention_dropout=0.5).train()
    original.generation_config.max_new_tokens = 3
    before = torch.get_rng_state()
    first = quantized(original, format="nvfp4", bits=6)
    assert torch.equal(torch.get_rng_state(), before)
    assert first.generation_config.max_new_tokens == 3
    assert all(m.training and "forward" not in vars(m) for m in first.modules())
    assert all(weight.grad is None for weight in first.parameters())
    torch.manual_seed(5)
    second = copy.deepcopy(original)
    with torch.inference_mode():
        quantize_(second, format="nvfp4", bits=6)
    assert same_state(first, second)


def test_dead_channels_and_idle_experts_are_rounded_plainly():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(64, 32))
    x = torch.randn(200, 8) @ torch.randn(8, 64)
    x[:, :16] = 0
    plain, model = (quantized(original, format="nvfp4", calibrate=c) for c in (False, x))
    ours, nearest = (tw.mx_dequantize(m[0].weight) for m in (model, plain))
    assert torch.equal(ours[:, :16], nearest[:, :16])
    assert not torch.equal(ours[:, 16:], nearest[:, 16:])

    original, one_token = narrow_model("mixtral"), TOKENS[:1, :1]
    plain, model = (quantized(original, format="nvfp4", calibrate=c) for c in (False, one_token))
    ours, nearest = (m.model.layers[0].mlp.experts.down_proj_blocks for m in (model, plain))
    assert (ours != nearest).flatten(1).any(1).sum() == original.config.num_experts_per_tok


def test_weights_that_a_model_rescales_when_it_runs_are_saved_as_they_were():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 1}
    original = transformers.RwkvForCausalLM(transformers.RwkvConfig(vocab_size=VOCABULARY, **sizes))
    model = quantized(original, calibrate=TOKENS)
    ours, theirs = (m.rwkv.blocks[1].attention.output.weight for m in (model, original))
    assert torch.equal(ours, theirs)
    assert not model.rwkv.layers_are_rescaled


def test_adapters_stay_out_of_the_weights_and_of_the_figures(tmp_path, capsys):
    needs("peft")
    import peft

    original, tokens = narrow_model("mixtral"), random_tokens(16, 0)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    settings = peft.LoraConfig(init_lora_weights=False, lora_alpha=64, **targets)
    adapted = peft.get_peft_model(copy.deepcopy(original), settings)
    layer = quantized(adapted, format="nvfp4", calibrate=tokens).unload().model.layers[0]
    want = original.model.layers[0].mlp.experts.down_proj
    got = tw.mx_dequantize(layer.mlp.experts._own_weights()[1])
    assert (got - want).norm() < 0.2 * want.norm()

    original.save_pretrained(tmp_path / "in")
    save_tokenizer(tmp_path / "in")
    options = "--calibrate", write_text(tmp_path / "text", tokens[:3])
    alone = run(capsys, tmp_path / "in", tmp_path / "out", *options)
    adapted.save_pretrained(tmp_path / "in")
    beside = run(capsys, tmp_path / "in", tmp_path / "out", *options, "--force")
    assert "adapter_model.safetensors" in beside["copied"]
    assert beside["calibration"] == alone["calibration"]


def test_inputs_that_are_not_tokens_go_to_the_part_that_takes_them():
    original = narrow_model("llama")
    hidden = torch.randn(200, 6) @ torch.randn(6, original.config.hidden_size)
    with pytest.raises(ValueError, match="takes token ids"):
        quantize_(original, calibrate=hidden)
    dense, model = original.model.layers[0].mlp, copy.deepcopy(original)
    quantize_(part := model.model.layers[0].mlp, calibrate=hidden)
    assert error(part, dense, hidden) < 0.8 * error(quantized(dense), dense, hidden)

    whisper, inputs = tiny_model("whisper")
    with pytest.warns(UserWarning, match=r"never reach model\.decoder"):
        quantize_(whisper, calibrate=inputs["input_features"])


def test_windows_have_the_markers_of_a_tokenizer_that_is_written_in_python():
    tokenizer, config = transformers.ByT5Tokenizer(), transformers.T5Config()
    texts = ["the first fifth", "and then more..", "up to the end. "]
    windows = samples.windows_of("".join(texts) + "rest", tokenizer, config, 9)
    assert windows.tolist() == tokenizer(texts).input_ids


def test_a_few_huge_tokens_do_not_spoil_the_others():
    torch.manual_seed(0)
    original, mixing = nn.Sequential(nn.Linear(64, 64)), torch.randn(8, 64)
    x, unseen = (torch.randn(400, 8) @ mixing + torch.randn(400, 64) / 4 for _ in range(2))
    spoilt = torch.cat([x, 1000 * torch.randn(4, 64)])
    errors = [error(quantized(original, calibrate=c), original, unseen) for c in (x, spoilt, False)]
    assert errors[1] < 1.3 * errors[0] < 0.7 * errors[2]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.loud, self.quiet = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        return 30 * self.q_proj(x) + self.k_proj(x) / 9 + 5 * self.loud(x) + self.quiet(x)


@pytest.mark.parametrize(
    ("bits", "wide"),
    [
        (4.5, set()),
        (5.5, {"loud"}),
        (6.4, {"q_proj", "k_proj"}),
        (7.4, {"q_proj", "k_proj", "loud"}),
        (8.25, {"q_proj", "k_proj", "loud", "quiet"}),
    ],
)
def test_bits_go_to_the_most_harmed_groups_that_fit(bits, wide):
    torch.manual_seed(0)
    model = quantized(Branches(), format="nvfp4", calibrate=torch.randn(256, 32), bits=bits)
    assert {name for name, format in formats(model).items() if format == "e4m3"} == wide


@pytest.mark.parametrize(
    ("options", "failure", "message"),
    [
        ({"calibrate": "some text"}, TypeError, "tokenizer's input_ids"),
        ({"calibrate": True}, ValueError, "no causal language model"),
        ({"calibrate": torch.full((4, 32), torch.nan)}, ValueError, "give q_proj inputs that are"),
        ({"calibrate": torch.zeros(4, 32)}, ValueError, "reach none of the layers"),
        ({"calibrate": torch.ones(0, 32)}, ValueError, "must be a batch"),
        ({"bits": 4}, ValueError, "from 4.25 to 8.25"),
        ({"bits": 6, "format": "mxfp8"}, ValueError, "needs a format of 4 bits"),
        ({"calibrate": True, "scale_rounding": "even"}, ValueError, "searches"),
    ],
)
def test_a_refusal_changes_nothing(options, failure, message):
    model = Branches()
    before = copy.deepcopy(model)
    with pytest.raises(failure, match=message):
        quantize_(model, **options)
    assert same_state(model, before)
    assert torch.equal(model(torch.ones(32)), before(torch.ones(32)))


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "granitemoe"])
def test_the_command_gives_the_model_that_quantize_gives(kind, tmp_path, capsys):
    original, tokens = narrow_model(kind), random_tokens(36, 2)
    tokens[:, 0] = 1
    original.save_pretrained(tmp_path / "in", max_shard_size="200kB")
    save_tokenizer(tmp_path / "in")
    text = write_text(tmp_path / "text", tokens[:, 1:])
    options = ["--format", "nvfp4", "--calibrate", text, "--bits", 6.5, "--embeddings"]
    report = run(capsys, tmp_path / "in", tmp_path / "out", *options)["calibration"]

    is_held_out = torch.arange(36) % 9 == 0
    options = {"format": "nvfp4", "bits": 6.5, "embeddings": True}
    want = quantized(original, calibrate=tokens[~is_held_out], **options)
    model = from_pretrained(tmp_path / "out")
    assert same_state(model, want)
    assert set(formats(model).values()) >= {"e4m3"}
    assert 4.5 < report["bits"] <= 6.5
    assert report["tokens"] == 32 * 16

    with torch.no_grad():
        p, q = (m(tokens[is_held_out]).logits.log_softmax(-1) for m in (original, model))
    divergence = (p.exp() * (p - q)).sum(-1).mean().item()
    assert report["held_out"]["kl_divergence"] == pytest.approx(divergence, rel=1e-3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "text"]


def test_the_command_samples_text_and_shows_progress(tmp_path, capsys):
    original = narrow_model("gpt_oss")
    original.save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--calibrate"]) == 0
    out, err = capsys.readouterr()
    assert "KL divergence" in out
    assert re.search(r"sampling text: \d+%, about \d+:\d\d left", err)
    plain, unseen = quantized(original, keep="self_attn"), random_tokens(32, 1)
    model = from_pretrained(tmp_path / "out")
    assert error(model, original, unseen) < 0.8 * error(plain, original, unseen)


def test_other_models_need_a_text(tmp_path, capsys):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    source, target, text = tmp_path / "in", tmp_path / "out", tmp_path / "text"
    transformers.T5ForConditionalGeneration(config).save_pretrained(source)
    write_text(text, random_tokens(1, 0))
    assert "give --calibrate a text file" in run(capsys, source, target, "--calibrate")
    assert "has no tokenizer" in run(capsys, source, target, "--calibrate", text)
    (source / "tokenizer_config.json").write_text("{}")
    assert "lack its vocabulary" in run(capsys, source, target, "--calibrate", text)
    save_tokenizer(source)
    assert "has 16 tokens, but calibration needs at least 30" in run(
        capsys, source, target, "--calibrate", text
    )
    assert not target.exists()

    write_text(text, random_tokens(20, 0))
    report = run(capsys, source, target, "--calibrate", text)["calibration"]
    assert report["uncalibrated"] == []
    assert 0 < report["held_out"]["relative_error"] < 0.3


def test_an_interrupted_run_leaves_nothing(tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    narrow_model("llama").save_pretrained(tmp_path / "in")
    monkeypatch.setattr(tw._core, "mx_fit", interrupt)
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--calibrate"]) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
