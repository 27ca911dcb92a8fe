"""What users are used to doing with a transformers model works on a packed one, or is refused."""

import gc
import json
import re
import weakref

import pytest
import torch
import transformers

import small_models
from checkpoints import assert_near, packed
from extras import needs
from processes import run_python
from small_models import TOKENS, dense_model, load_dense, logits, packed_layers
from tilewright.torch import from_pretrained, quantize_


@pytest.fixture
def folder(tmp_path):
    model = dense_model("llama", tie_word_embeddings=False)
    quantize_(model)
    model.save_pretrained(tmp_path / "packed")
    return tmp_path / "packed"


@pytest.mark.sees_gpu
@pytest.mark.parametrize("device_map", ["cpu", "auto", {"": "cpu"}, torch.device("cpu")], ids=str)
def test_the_options_of_a_model_card(folder, device_map):
    model = from_pretrained(
        folder, device_map=device_map, torch_dtype=torch.bfloat16, low_cpu_mem_usage=True
    )
    is_gpu = device_map == "auto" and torch.cuda.is_available()
    assert (model.device.type, model.dtype) == ("cuda" if is_gpu else "cpu", torch.bfloat16)


@pytest.mark.parametrize("other", ["disk", "meta"])
def test_a_device_map_with_several_places_is_refused(folder, other):
    with pytest.raises(ValueError, match="device_map must name one device"):
        from_pretrained(folder, device_map={"model": "cpu", "lm_head": other})


@pytest.mark.parametrize("how", ["from_pretrained", "quantize_"])
def test_trainer_refuses_a_frozen_model_and_trains_an_adapter(how, folder):
    needs("peft")
    import peft

    model = from_pretrained(folder) if how == "from_pretrained" else dense_model("llama")
    quantize_(model)
    options = transformers.TrainingArguments(
        str(folder.parent / "run"), max_steps=1, use_cpu=True, report_to=[], save_strategy="no"
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    with pytest.raises(ValueError, match="attach trainable adapters"):
        transformers.Trainer(model, options, train_dataset=data)
    before = logits(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    transformers.Trainer(adapted, options, train_dataset=data).train()
    assert not torch.equal(logits(adapted.eval()), before)


def test_half_and_float_convert_all_but_the_packed_bytes(folder):
    model = from_pretrained(folder)
    assert logits(model.half()).dtype == torch.float16
    assert_near(logits(model.float()), logits(from_pretrained(folder)), 1e-2)


def test_a_model_is_freed_at_once(folder):
    gc.disable()
    try:
        model = from_pretrained(folder)
        model.save_pretrained(folder)
        gc.collect()  # transformers leaves cycles of its own behind.
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_a_dense_head_is_resized_and_a_packed_one_is_left_as_it_was(folder):
    model = from_pretrained(folder)
    model.resize_token_embeddings(100, mean_resizing=False)
    assert logits(model).shape[-1] == 100

    tensors = small_models.read(folder)
    data, scale, _ = packed(tensors.pop("lm_head.weight"))
    head = {"lm_head.weight_packed": data, "lm_head.weight_scale": scale}
    small_models.write(folder, tensors | head)
    model = from_pretrained(folder)
    want = logits(model)
    with pytest.raises(NotImplementedError, match="the head is packed"):
        model.resize_token_embeddings(100)
    assert len(model.resize_token_embeddings().weight) == model.config.vocab_size == 96
    assert torch.equal(logits(model), want)


def test_the_state_dict_that_is_given_is_the_one_saved(folder):
    model = from_pretrained(folder)
    state = model.state_dict() | {"model.norm.weight": torch.full((64,), 3.0)}
    model.save_pretrained(folder, state_dict=state)
    assert (from_pretrained(folder).model.norm.weight == 3).all()


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.1.mlp"])
def test_a_model_that_was_quantised_in_part_is_read_by_transformers(part, tmp_path):
    needs("compressed_tensors")
    model = dense_model("llama", tie_word_embeddings=False).bfloat16()
    names = quantize_(model.get_submodule(part))
    assert [f"{part}.{name}" for name in names] == packed_layers(model) != []
    model.save_pretrained(tmp_path)
    ours = from_pretrained(tmp_path)
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_near(logits(load_dense(tmp_path)).float(), logits(ours).float(), 0.05)


def test_transformers_reads_it_with_another_head_or_none(tmp_path):
    needs("compressed_tensors")
    model = dense_model("llama", tie_word_embeddings=False)
    quantize_(model, keep="layers.1.mlp.up_proj")
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "body")
    for folder, kind, new in [
        ("whole", transformers.AutoModel, set()),
        ("whole", transformers.AutoModelForSequenceClassification, {"score.weight"}),
        ("body", transformers.AutoModel, set()),
        ("body", transformers.AutoModelForCausalLM, {"lm_head.weight"}),
    ]:
        report = kind.from_pretrained(tmp_path / folder, output_loading_info=True)[1]
        assert set(report["missing_keys"]) == new


@pytest.mark.parametrize("kind_", ["mixtral", "granitemoe", "gpt_oss"])
def test_vllm_finds_dense_experts_ignored_and_packed_ones_not(kind_, cli, tmp_path):
    """It asks about `<experts>.0.<projection>` under the stored name, and about no class."""
    model = dense_model(kind_)
    model.save_pretrained(tmp_path / "dense")
    stored = [key for key in small_models.read(tmp_path / "dense") if re.search("moe|experts", key)]
    keep = [f"--keep={key}" for key in stored if "bias" not in key and kind_ == "gpt_oss"]
    keep = keep or ["--keep=layers.0.block_sparse_moe"]
    assert cli("quantize", tmp_path / "dense", tmp_path / "command", *keep)[0] == 0
    quantize_(model, keep="experts" if kind_ == "gpt_oss" else "layers.0.*.experts")
    model.save_pretrained(tmp_path / "saved")
    block = "mlp" if kind_ == "gpt_oss" else "block_sparse_moe"
    for name in ("command", "saved"):
        config = json.loads((tmp_path / name / "config.json").read_text())
        patterns = [p[3:] for p in config["quantization_config"]["ignore"] if p.startswith("re:")]
        asked = [f"model.layers.{layer}.{block}.experts.0.down_proj" for layer in (0, 1)]
        asked.append("model.layers.0.self_attn.q_proj")
        ignored = [any(re.match(pattern, module) for pattern in patterns) for module in asked]
        assert ignored == [True, kind_ == "gpt_oss", False]


def test_without_pytorch_the_command_writes_the_same_or_keeps_transformers_out(cli, tmp_path):
    needs("compressed_tensors")
    for kind in ("mixtral", "gpt_oss", "deepseek_v4"):
        dense_model(kind).save_pretrained(tmp_path / kind)
    result = run_python(
        "import sys; sys.modules['torch'] = None; from tilewright.cli import main\n"
        f"for kind in {[str(path) for path in tmp_path.iterdir()]}:\n"
        "    assert main(['quantize', kind, kind + '-alone']) == 0"
    )
    assert (result.returncode, result.stderr.count("could not be asked")) == (0, 1)
    for kind in ("mixtral", "gpt_oss"):
        assert cli("quantize", tmp_path / kind, tmp_path / f"{kind}-with")[0] == 0
        for name in ("config.json", "model.safetensors"):
            alone, helped = (tmp_path / f"{kind}-{how}" / name for how in ("alone", "with"))
            assert alone.read_bytes() == helped.read_bytes()
    assert packed_layers(from_pretrained(tmp_path / "deepseek_v4-alone"))
    with pytest.raises(ValueError, match=r"load with tilewright\.torch\.from_pretrained"):
        load_dense(tmp_path / "deepseek_v4-alone")
