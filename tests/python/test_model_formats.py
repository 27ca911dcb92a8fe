"""Models that quantize_ packs in NVFP4, in MXFP8, in a mix, or with their embeddings."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import tilewright as tw
from checkpoints import assert_near
from small_models import (
    TOKENS,
    dense_model,
    load_dense,
    logits,
    logits_in_transformers,
    packed_layers,
    read,
)
from tilewright.torch import MXEmbedding, MXLinear, from_pretrained, quantize_


def mix_(model):
    quantize_(model, format="nvfp4", keep=["self_attn", "layers.1"], embeddings=True)
    quantize_(model.model.layers[0], format="mxfp8")
    quantize_(model)


RECIPES = {
    "nvfp4": lambda model: quantize_(model, format="nvfp4"),
    "mxfp8": lambda model: quantize_(model, format="mxfp8"),
    "embeddings": lambda model: quantize_(model, embeddings=True),
    "mix": mix_,
}


def dense_twin(model, dense):
    """Gives `dense` the values of the packed weights, which must be near its own."""
    for name, weight in dense.named_parameters():
        module, _, leaf = name.rpartition(".")
        if module in packed_layers(model) and "bias" not in leaf:
            values = getattr(model.get_submodule(module), leaf).clone()
            values = values.T if type(dense.get_submodule(module)).__name__ == "Conv1D" else values
            assert 0 < (values - weight).norm() < 0.15 * weight.norm()
            weight.detach().copy_(values)
    return dense


@pytest.mark.filterwarnings("ignore::UserWarning:compressed_tensors")
@pytest.mark.parametrize(
    ("kind_", "is_tied", "recipe", "format", "transformers_reads"),
    [
        ("llama", True, "nvfp4", "nvfp4-pack-quantized", True),
        ("llama", True, "mxfp8", "mxfp8-quantized", True),
        ("llama", False, "mix", "mixed-precision", True),
        ("llama", True, "mix", "mixed-precision", False),
        ("gemma3_text", True, "embeddings", "mixed-precision", False),
        ("gpt2", True, "embeddings", "mixed-precision", False),
        ("mixtral", False, "nvfp4", "nvfp4-pack-quantized", False),
        ("mixtral", False, "mxfp8", "mxfp8-quantized", False),
        ("mixtral", False, "embeddings", "mixed-precision", True),
        ("granitemoe", True, "mix", "mixed-precision", False),
        ("gpt_oss", False, "mix", None, False),
        ("gpt_oss", False, "mxfp8", None, False),
    ],
)
def test_a_model_runs_saves_and_loads(kind_, is_tied, recipe, format, transformers_reads, tmp_path):
    model, dense = (dense_model(kind_, tie_word_embeddings=is_tied) for _ in range(2))
    count = model.num_parameters()
    RECIPES[recipe](model)
    want = logits(dense_twin(model, dense))
    assert_near(logits(model), want)

    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path)
    assert packed_layers(loaded) == packed_layers(model)
    assert loaded.num_parameters() == model.num_parameters() == count
    assert torch.equal(logits(loaded), logits(model))
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert format in (None, settings["format"])
    if transformers_reads:
        assert_near(logits_in_transformers(tmp_path), want)
    else:
        with pytest.raises(ValueError, match=r"load with tilewright\.torch\.from_pretrained"):
            load_dense(tmp_path)


def test_weights_that_compressed_tensors_cannot_describe_are_saved_for_us_alone(tmp_path):
    model, name = dense_model("llama"), "model.layers.0.mlp.up_proj"
    dense = model.get_submodule(name)
    model.set_submodule(name, MXLinear(tw.mx_quantize(dense.weight.detach(), "e5m2"), dense.bias))
    quantize_(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    with pytest.raises(ValueError, match=r"load with tilewright\.torch\.from_pretrained"):
        load_dense(tmp_path)


def test_layers_that_vllm_fuses_share_a_tensor_scale():
    model = dense_model("mixtral")
    attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts
    attention.k_proj.weight.detach().mul_(64)
    experts.gate_up_proj.detach()[1, -1] *= 64  # a row of one expert's up projection
    quantize_(model, format="nvfp4")
    q, k, v, o = (getattr(attention, f"{x}_proj").weight_tensor_scale.unique() for x in "qkvo")
    assert q == k == v > 16 * o
    factors = model.model.layers[0].mlp.experts.gate_up_proj_tensor_scale
    assert (factors == factors[:, :1]).all()
    assert factors[1, 0] > 16 * factors[0, 0]


def test_the_format_decides_which_widths_are_packed():
    model = nn.Sequential(nn.Linear(48, 8), nn.Linear(8, 8))
    assert quantize_(model, format="mxfp8") == []
    with pytest.raises(ValueError, match="format must be one of 'mxfp4', 'nvfp4', 'mxfp8'"):
        quantize_(model, format="int4")
    with pytest.raises(ValueError, match="NVFP4 searches"):
        quantize_(model, format="nvfp4", scale_rounding="even")
    assert quantize_(model, format="nvfp4") == ["0"]


def test_embeddings_never_saturate_and_refuse_nan():
    model = nn.ModuleDict({"embed": nn.Embedding(4, 32), "lm_head": nn.Linear(32, 4)})
    model.embed.weight.detach()[0, 0] = 511  # e4m3 ends at 448.
    model.lm_head.weight.detach()[0, 0] = torch.nan
    with pytest.raises(ValueError, match="lm_head holds NaN"):
        quantize_(model, embeddings=True)
    assert quantize_(model, embeddings=True, keep="lm_head", scale_rounding="floor") == ["embed"]
    assert model.embed(torch.tensor(0))[0] == 512


def assert_tied(model):
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    assert isinstance(embedding, MXEmbedding)
    assert embedding.weight_packed is head.weight_packed
    assert embedding.weight_scale is head.weight_scale
    assert next(embedding.parameters()) is next(head.parameters())


def test_a_tied_pair_keeps_one_copy_of_its_bytes(tmp_path):
    model = dense_model("gemma3_text")
    assert quantize_(model, embeddings=True)[::15] == ["model.embed_tokens", "lm_head"]
    want, state = logits(model), copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path)
    stored = {key: t.dtype for key, t in read(tmp_path).items() if "layers" not in key}
    assert stored == {
        "model.embed_tokens.weight": torch.float8_e4m3fn,
        "model.embed_tokens.weight_scale": torch.uint8,
        "model.norm.weight": torch.float32,
    }
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        from_pretrained(tmp_path),
    ):
        other.tie_weights()
        assert_tied(other)
        assert torch.equal(logits(other), want)
        other.lm_head.weight_scale.zero_()
        other.load_state_dict({key: t.clone() for key, t in state.items()}, assign=True)
        assert_tied(other)
        assert torch.equal(logits(other), want)
        assert_tied(other.half().to("meta"))
        assert_tied(other.to_empty(device="cpu"))
    assert torch.equal(logits(model), want)
    with pytest.raises(NotImplementedError, match="the embedding or the head is packed"):
        model.resize_token_embeddings(128)


def test_a_tie_that_the_config_denies_is_not_saved(tmp_path):
    model = dense_model("llama")
    quantize_(model, embeddings=True)
    model.config.tie_word_embeddings = False
    with pytest.raises(ValueError, match=r"'lm_head\.weight' is not as the config describes"):
        model.save_pretrained(tmp_path)


def test_all_that_is_tied_to_the_embedding_is_packed_with_it(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=96, **sizes))
    names = {name for name in quantize_(model.eval(), embeddings=True) if "block" not in name}
    assert names == {"shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"}
    model.save_pretrained(tmp_path)
    assert [key for key, t in read(tmp_path).items() if t.shape == (96, 32)] == ["shared.weight"]
    got, want = (
        m(TOKENS, decoder_input_ids=TOKENS).logits for m in (from_pretrained(tmp_path), model)
    )
    assert torch.equal(got, want)


def test_an_embedding_that_must_stay_dense_says_why():
    class Reads(nn.Embedding):
        def forward(self, ids):
            return self.weight[ids]

    for layer, reason in [
        (Reads(4, 32), "no packed layer does what this Reads does"),
        (nn.Embedding(4, 32, max_norm=1), "no packed layer does"),
        (nn.Embedding(4, 48), "K is not a multiple of 32"),
    ]:
        with pytest.warns(UserWarning, match=f"0 stays dense, since {reason}"):
            assert quantize_(nn.Sequential(layer), embeddings=True) == []
    model = dense_model("llama")
    assert "model.embed_tokens" not in quantize_(model, embeddings=True, keep="lm_head")
    with pytest.warns(UserWarning, match="tied to a layer outside"):
        assert quantize_(model.model, embeddings=True) == []


def test_a_model_with_packed_embeddings_compiles():
    torch.compiler.reset()
    model = dense_model("gemma3_text", num_hidden_layers=1)
    quantize_(model, format="nvfp4", embeddings=True)
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(model))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("is_packed_first", [True, False])
def test_lora_trains_a_packed_embedding_and_head_under_checkpointing(is_packed_first, tmp_path):
    def adapted(model):
        checkpointing = getattr(model, "activation_checkpointing_enable", None)  # its newer name
        (checkpointing or model.gradient_checkpointing_enable)({"use_reentrant": True})
        model.enable_input_require_grads()
        targets = ["embed_tokens", "lm_head", "q_proj"]
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    def gradients(model):
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    base = dense_model("gemma3_text")
    quantize_(base, embeddings=True)
    twin = adapted(dense_twin(base, dense_model("gemma3_text")))
    model = adapted(copy.deepcopy(base) if is_packed_first else dense_model("gemma3_text"))
    quantize_(model, embeddings=True)
    assert isinstance(model.get_input_embeddings().base_layer, MXEmbedding)
    assert_near(gradients(model), gradients(twin))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model.eval()))
    with pytest.raises(NotImplementedError, match="merging an adapter"):
        model.merge_and_unload()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "option", [{"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": [3]}], ids=str
)
def test_peft_may_not_train_a_packed_embedding_itself(option):
    model = dense_model("llama")
    quantize_(model, embeddings=True)
    with pytest.raises(NotImplementedError, match=f"{min(option)} would train"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **option))
