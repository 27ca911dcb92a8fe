"""Models that quantize_ or the command has packed, against their rounded weights."""

import copy
import math
import pickle
import resource
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors import SafetensorError

import small_models
from checkpoints import assert_near, files_of, packed
from extras import needs
from small_models import KINDS, dense_model, load_dense, logits, packed_layers
from tilewright import load_mx, mx_quantize
from tilewright.torch import MXLinear, from_pretrained, quantize_

each_kind = pytest.mark.parametrize("kind_", KINDS)


@each_kind
def test_quantize_matches_rounded_weights_and_saves(kind_, tmp_path):
    model, twin = dense_model(kind_), dense_model(kind_)
    names = quantize_(model)
    assert names == packed_layers(model)
    attention = {"q_proj", "k_proj", "v_proj", "o_proj"}
    mlp = {"gate_proj", "up_proj", "down_proj"}
    leaves = {
        "llama": attention | mlp,
        "gpt2": {"c_attn", "c_proj", "c_fc"},
        "deepseek_v4": mlp | {"experts", "q_a_proj", "kv_proj", "o_b_proj", "weights_proj"},
    }
    assert {name.split(".")[-1] for name in names} == leaves.get(kind_, {*attention, "experts"})
    for name in names:
        for leaf, weight in twin.get_submodule(name).named_parameters():
            if "bias" not in leaf:
                is_turned = kind_ == "gpt2" or (kind_ == "gpt_oss" and leaf != "weight")
                rows = weight.detach().mT if is_turned else weight.detach()
                rows.copy_(packed(rows)[2])
    assert_near(logits(model), logits(twin))
    assert quantize_(model) == []
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("kind_", ["llama", "gpt2", "mixtral"])
def test_the_command_makes_the_model_that_quantize_does(kind_, cli, tmp_path):
    dense_model(kind_).save_pretrained(tmp_path / "dense", max_shard_size="200kB")
    assert cli("quantize", tmp_path / "dense", tmp_path / "packed")[0] == 0
    model, loaded = dense_model(kind_), from_pretrained(tmp_path / "packed")
    quantize_(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_SIZES = {SINGLE: "1GB", INDEX: "20kB"}


@pytest.mark.parametrize(("old", "new"), [(SINGLE, INDEX), (INDEX, SINGLE)])
def test_saving_in_the_other_form_replaces_the_old_one(old, new, tmp_path):
    first = dense_model("llama")
    quantize_(first)
    first.save_pretrained(tmp_path, max_shard_size=SHARD_SIZES[old])
    second = copy.deepcopy(pickle.loads(pickle.dumps(first)))  # It must save itself, not `first`.
    second.model.layers[0].mlp.up_proj.weight_scale.add_(1)
    second.save_pretrained(tmp_path, is_main_process=False, max_shard_size=SHARD_SIZES[new])
    assert (tmp_path / old).exists()
    for folder in (tmp_path, tmp_path / "fresh"):
        second.save_pretrained(folder, max_shard_size=SHARD_SIZES[new])
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(second))
    assert not torch.equal(logits(first), logits(second))
    assert files_of(tmp_path) == files_of(tmp_path / "fresh") | {"fresh": False}


@pytest.mark.parametrize("old", SHARD_SIZES)
@pytest.mark.parametrize("new", SHARD_SIZES)
def test_a_save_that_runs_out_of_room_changes_nothing(old, new, tmp_path):
    first = dense_model("llama")
    quantize_(first)
    first.save_pretrained(tmp_path, max_shard_size=SHARD_SIZES[old])
    before, model = files_of(tmp_path), from_pretrained(tmp_path, rms_norm_eps=0.5)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(SafetensorError, match="too large"):
            model.save_pretrained(tmp_path, max_shard_size=SHARD_SIZES[new])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(tmp_path) == before


def test_a_save_removes_its_own_old_shards_and_nothing_else(tmp_path):
    model, folder = dense_model("llama"), tmp_path / "used"
    quantize_(model)
    model.save_pretrained(folder, variant="mx", max_shard_size="20kB")
    (folder / "tokenizer.json").write_text("{}")
    others = files_of(folder)
    model.save_pretrained(folder, max_shard_size="10kB")
    for place in (folder, tmp_path / "fresh"):
        model.save_pretrained(save_directory=place, max_shard_size="30kB")
    assert files_of(folder) == others | files_of(tmp_path / "fresh")


def test_saving_an_adapter_leaves_the_checkpoint_beside_it(tmp_path):
    needs("peft")
    import peft

    model = dense_model("llama")
    quantize_(model)
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    before = files_of(tmp_path)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    after = files_of(tmp_path)
    assert after.items() > before.items()
    assert "adapter_model.safetensors" in after


def test_an_upload_goes_to_the_repository_that_the_folder_names(tmp_path, monkeypatch):
    uploads = []
    hub = SimpleNamespace(create_repo=lambda name, **_: SimpleNamespace(repo_id=name))
    card = SimpleNamespace(save=lambda file: Path(file).touch())
    monkeypatch.setattr("transformers.modeling_utils.hf_api", lambda: hub)
    monkeypatch.setattr(
        "transformers.modeling_utils.create_and_tag_model_card", lambda *_, **__: card
    )
    model = dense_model("llama")
    quantize_(model)
    model._upload_modified_files = lambda folder, name, *_, **__: uploads.append(
        (name, files_of(Path(folder)))
    )
    model.save_pretrained(tmp_path / "mine", push_to_hub=True)
    assert uploads == [("mine", files_of(tmp_path / "mine"))]


@pytest.mark.parametrize("order", [1, -1], ids=["after quantize_", "before quantize_"])
def test_an_nvfp4_layer_that_was_put_in_by_hand_is_saved(order, tmp_path):
    model, name = dense_model("llama"), "model.layers.0.self_attn.o_proj"
    layer = MXLinear(mx_quantize(model.get_submodule(name).weight.detach(), "nvfp4"))
    for step in [lambda: quantize_(model), lambda: model.set_submodule(name, layer)][::order]:
        step()
    assert model.get_submodule(name) is layer
    model.save_pretrained(tmp_path)
    assert_near(logits(from_pretrained(tmp_path)), logits(model))


def test_an_nvfp4_layer_that_transformers_saved_alone_is_refused_for_its_format(tmp_path):
    model, name = dense_model("llama"), "model.layers.0.mlp.up_proj"
    layer = MXLinear(mx_quantize(model.get_submodule(name).weight.detach(), "nvfp4"))
    model.set_submodule(name, layer)
    model.save_pretrained(tmp_path, state_dict=model.state_dict())  # The layer never hears of it.
    saved = small_models.read(tmp_path)[f"{name}.weight_tensor_scale"]
    assert torch.equal(saved, layer.weight_tensor_scale)
    with pytest.raises(ValueError, match=r"weight_tensor_scale'.* is from a packed layer's"):
        from_pretrained(tmp_path)


def test_a_variant_replaces_only_itself(tmp_path):
    model = dense_model("llama")
    quantize_(model)
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, variant="mx")
    model.save_pretrained(tmp_path, variant="mx", max_shard_size=SHARD_SIZES[INDEX])
    assert not (tmp_path / "model.mx.safetensors").exists()
    assert (tmp_path / SINGLE).exists()


def test_the_command_leaves_nothing_of_the_other_form(cli, tmp_path):
    for form, size in SHARD_SIZES.items():
        dense_model("llama").save_pretrained(tmp_path / f"dense-{form}-in", max_shard_size=size)
    for form in (SINGLE, INDEX, SINGLE):
        assert cli("quantize", tmp_path / f"dense-{form}-in", tmp_path / "out", "--force")[0] == 0
        assert [file.name for file in (tmp_path / "out").glob("model.*")] == [form]


def test_the_command_makes_a_deepseek_that_runs(cli, tmp_path):
    dense_model("deepseek_v4").save_pretrained(tmp_path / "dense")
    assert cli("quantize", tmp_path / "dense", tmp_path / "packed")[0] == 0
    tensors = small_models.read(tmp_path / "dense")
    for name in load_mx(tmp_path / "packed"):
        tensors[name] = packed(tensors[name])[2]
    small_models.write(tmp_path / "dense", tensors)
    assert_near(
        logits(from_pretrained(tmp_path / "packed")), logits(load_dense(tmp_path / "dense"))
    )


def test_a_layer_that_overflows_float16_is_never_packed_in_it(cli, tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=32, d_ff=32, d_kv=4, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "dense")
    assert cli("quantize", tmp_path / "dense", tmp_path / "packed")[0] == 0
    with pytest.raises(ValueError, match=r"wo' can overflow float16"):
        from_pretrained(tmp_path / "packed", dtype="float16")
    half = model.from_pretrained(tmp_path / "dense", dtype="float16")
    all_layers = packed_layers(from_pretrained(tmp_path / "packed", dtype="bfloat16"))
    assert quantize_(model) == all_layers
    assert {name.split(".")[-1] for name in {*all_layers} - {*quantize_(half)}} == {"wo"}


def test_mamba_runs_though_it_reads_a_layers_weight(cli, tmp_path):
    config = transformers.MambaConfig(
        vocab_size=96, hidden_size=32, num_hidden_layers=1, time_step_rank=32
    )
    model = transformers.MambaForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "dense")
    assert cli("quantize", tmp_path / "dense", tmp_path / "packed")[0] == 0
    assert [name.split(".")[-1] for name in quantize_(model)] == ["in_proj", "x_proj", "out_proj"]
    assert torch.equal(logits(from_pretrained(tmp_path / "packed")), logits(model))


def test_jamba_matches_rounded_weights_and_saves(cli, tmp_path):
    model, twin = dense_model("jamba"), dense_model("jamba")
    model.save_pretrained(tmp_path / "dense")
    names = quantize_(model)
    leaves = {name.split(".")[-1] for name in names}
    assert leaves >= {"in_proj", "x_proj", "q_proj", "up_proj", "experts"}
    for name in names:
        for leaf, weight in twin.get_submodule(name).named_parameters():
            if "bias" not in leaf:
                weight.detach().copy_(packed(weight.detach())[2])
    assert_near(logits(model), logits(twin))
    model.save_pretrained(tmp_path / "saved")
    assert cli("quantize", tmp_path / "dense", tmp_path / "packed")[0] == 0
    for folder in ("saved", "packed"):
        assert torch.equal(logits(from_pretrained(tmp_path / folder)), logits(model))


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    ("kind_", "keep", "config"),
    [("gpt_oss", "self_attn", "Mxfp4Config"), ("llama", "layers.1.mlp", "CompressedTensorsConfig")],
)
def test_transformers_loads_what_was_saved(kind_, keep, config, tmp_path):
    if config == "CompressedTensorsConfig":
        needs("compressed_tensors")
    model = dense_model(kind_)
    quantize_(model, keep=keep)
    model.save_pretrained(tmp_path)
    twin = load_dense(tmp_path, quantization_config=getattr(transformers, config)(dequantize=True))
    assert_near(logits(model), logits(twin.float()))


def test_quantize_leaves_an_untied_head_of_any_name():
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=32, num_hidden_layers=1, num_attention_heads=1
    )
    names = quantize_(transformers.BertForMaskedLM(config))
    assert len(names) == 6
    assert all(name.startswith("bert.encoder") for name in names)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -3.4e38])
@pytest.mark.parametrize(
    ("kind_", "name"),
    [
        ("llama", "model.layers.1.mlp.down_proj.weight"),
        ("gpt2", "transformer.h.1.mlp.c_proj.weight"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_a_weight_that_would_not_be_finite_is_refused_before_any_change(kind_, name, value):
    model, layer = dense_model(kind_), name.rpartition(".")[0]
    model.get_parameter(name).detach().view(-1)[77] = value
    with pytest.raises(ValueError, match=f"{layer} holds NaN, Inf or a value too large"):
        quantize_(model, scale_rounding="even")
    assert packed_layers(model) == []
    assert quantize_(model, keep=layer)


@pytest.mark.parametrize("kind_", ["llama", "mixtral"])
def test_a_model_that_a_device_map_offloads_is_refused_before_any_change(kind_, tmp_path):
    needs("peft")  # which brings accelerate
    dense_model(kind_, tie_word_embeddings=False).save_pretrained(tmp_path / "dense")
    places = dict.fromkeys(["embed_tokens", "layers.0", "norm", "rotary_emb"], "cpu")
    places = {f"model.{name}": place for name, place in (places | {"layers.1": "disk"}).items()}
    options = {"device_map": places | {"lm_head": "cpu"}, "offload_folder": tmp_path / "disk"}
    model = load_dense(tmp_path / "dense", **options)
    with pytest.raises(ValueError, match="offloaded or dispatched by a device_map"):
        quantize_(model)
    assert packed_layers(model) == []
    assert quantize_(load_dense(tmp_path / "dense", device_map="cpu"))


def test_weights_that_a_parent_fetches_are_refused_and_a_bare_skeleton_is_not():
    needs("peft")  # which brings accelerate
    from accelerate import cpu_offload

    model = dense_model("llama")
    cpu_offload(model, "cpu", preload_module_classes=["LlamaDecoderLayer"])
    with pytest.raises(ValueError, match="offloaded or dispatched by a device_map"):
        quantize_(model)
    assert len(quantize_(dense_model("llama").to("meta"))) == 14
