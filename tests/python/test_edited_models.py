"""A model that is packed in part, changed or shared is saved whole, or the folder is left alone."""

import gc

import pytest
import torch
import transformers
from torch import nn

import small_models
from checkpoints import assert_near, files_of, same_bytes
from extras import needs
from small_models import dense_model, load_dense, logits, packed_layers, read
from tilewright import mx_quantize
from tilewright.torch import MXLinear, from_pretrained, quantize_

BERT = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def saved(folder, kind="llama", **options):
    model = dense_model(kind)
    quantize_(model, **options)
    model.save_pretrained(folder)
    return from_pretrained(folder)


def test_a_model_that_does_not_know_of_its_packed_layers_is_not_saved(tmp_path):
    model = dense_model("llama")
    model.model.layers[1].mlp = saved(tmp_path / "donor").model.layers[1].mlp
    with pytest.raises(ValueError, match="does not know that it holds packed layers"):
        model.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.glob("out/*.safetensors"))
    assert quantize_(model, keep="*") == []
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(logits(from_pretrained(tmp_path / "out")), logits(model))


@pytest.mark.parametrize("stated", [None, "bfloat16"])
def test_tensors_that_a_default_load_rounds_are_saved_unrounded(stated, tmp_path):
    saved(tmp_path)
    small_models.edit_config(tmp_path, dtype=stated)
    before, model = read(tmp_path), from_pretrained(tmp_path)
    assert model.dtype == torch.bfloat16
    model.model.norm.weight.detach().add_(1)
    model.save_pretrained(tmp_path)
    changed = [key for key, now in read(tmp_path).items() if not same_bytes(now, before[key])]
    assert changed == ["model.norm.weight"]
    from_pretrained(tmp_path, dtype="bfloat16").save_pretrained(tmp_path)
    assert {tensor.dtype for tensor in read(tmp_path).values()} == {torch.uint8, torch.bfloat16}


def test_an_adapter_beside_the_weights_is_applied_and_follows_the_command(cli, tmp_path):
    needs("peft")
    import peft

    model = dense_model("llama")
    model.save_pretrained(tmp_path / "dense")
    quantize_(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "dense")
    assert cli("quantize", tmp_path / "dense", tmp_path / "packed")[0] == 0
    assert_near(logits(from_pretrained(tmp_path / "packed")), logits(model.eval()))


@pytest.mark.parametrize(("old", "new"), [(None, "mx"), ("fp32", None)])
@pytest.mark.parametrize("size", ["1GB", "50kB"])
def test_a_save_that_would_spoil_another_variant_is_refused(old, new, size, tmp_path):
    model = dense_model("llama")
    model.save_pretrained(tmp_path, variant=old, max_shard_size=size)
    before = files_of(tmp_path)
    quantize_(model)
    with pytest.raises(ValueError, match=r"needs the config\.json"):
        model.save_pretrained(tmp_path, variant=new)
    assert files_of(tmp_path) == before


EDITS = {
    "a layer less": lambda model: model.model.layers.pop(1),
    "a wrapped layer": lambda model: model.set_submodule(
        "model.layers.0.self_attn.q_proj", nn.Sequential(model.model.layers[0].self_attn.q_proj)
    ),
    "another width": lambda model: model.set_submodule("model.norm", nn.RMSNorm(32)),
    "a tied head, packed": lambda model: model.set_submodule(
        "lm_head", MXLinear(mx_quantize(model.lm_head.weight.detach(), "e2m1"))
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_model_that_its_config_no_longer_describes_replaces_nothing(edit, tmp_path):
    model, before = saved(tmp_path, keep="self_attn"), files_of(tmp_path)
    EDITS[edit](model)
    with pytest.raises(ValueError, match="not as the config describes it"):
        model.save_pretrained(tmp_path)
    assert files_of(tmp_path) == before


def test_a_dense_model_with_the_same_config_stays_dense(tmp_path):
    packed = dense_model("llama")
    dense = type(packed)(packed.config).eval()
    quantize_(packed)
    assert packed.model.layers[0].mlp.config is packed.config is not dense.config
    dense.save_pretrained(tmp_path)
    assert torch.equal(logits(load_dense(tmp_path)), logits(dense))


def test_a_frozen_model_and_one_built_around_packed_layers_are_described(tmp_path):
    needs("compressed_tensors")
    model = dense_model("llama")
    gc.freeze()
    try:
        quantize_(model)
    finally:
        gc.unfreeze()
    model.save_pretrained(tmp_path / "frozen")
    load_dense(tmp_path / "frozen")
    other = dense_model("llama", tie_word_embeddings=False)
    other.model = model.model
    assert quantize_(other) == []
    other.save_pretrained(tmp_path / "around")
    load_dense(tmp_path / "around")
    with pytest.raises(ValueError, match="quantised already"):
        quantize_(load_dense(tmp_path / "around"))


def test_a_subclass_with_arguments_of_its_own_is_saved(tmp_path):
    class WithValueHead(transformers.LlamaForCausalLM):
        def __init__(self, config, values):
            super().__init__(config)
            self.value_head = nn.Linear(64, values)

    model = WithValueHead(dense_model("llama").config, 2).eval()
    quantize_(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


def test_a_part_is_judged_with_what_its_model_knows():
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**BERT))
    assert "output.dense" in quantize_(bert.bert.encoder.layer[0])
    assert quantize_(bert.cls) == ["predictions.transform.dense"]  # The decoder is tied.
    config = transformers.T5Config(vocab_size=8, d_model=32, d_ff=32, d_kv=4, num_layers=1)
    t5 = transformers.T5ForConditionalGeneration(config).half()
    assert {name.split(".")[-1] for name in quantize_(t5.encoder.block)} == {*"qkvo", "wi"}


def test_a_state_dict_of_the_release_loads_though_its_pooler_is_packed():
    old, new = (transformers.BertModel(transformers.BertConfig(**BERT)).eval() for _ in range(2))
    quantize_(old)
    quantize_(old.pooler)
    quantize_(new)
    assert {*packed_layers(old)} - {*packed_layers(new)} == {"pooler.dense"}
    new.load_state_dict(old.state_dict())
    tokens = small_models.TOKENS
    assert_near(new(tokens).pooler_output.detach(), old(tokens).pooler_output.detach())


def test_saving_a_mixture_does_not_copy_its_experts(tmp_path, monkeypatch):
    model, copied, clone = saved(tmp_path, "mixtral"), [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda t: copied.append(t.dtype) or clone(t))
    model.save_pretrained(tmp_path)
    monkeypatch.undo()
    assert torch.uint8 not in copied
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
