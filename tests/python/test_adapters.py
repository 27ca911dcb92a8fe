"""PEFT on packed models: an adapter acts as on the dequantised twin, or is refused plainly."""

import copy
from functools import cache

import peft
import pytest
import torch
import transformers

from adapted_models import (
    EXPERT_WEIGHTS,
    adapted,
    logits_and_gradients,
    lora,
    packed_copy,
    perturb,
    trainable,
    twin_of,
)
from checkpoints import assert_near
from layer_problems import assert_all_near
from small_models import TOKENS, logits
from tilewright.torch import from_pretrained, quantize_

pytestmark = pytest.mark.filterwarnings("ignore")  # transformers' and PEFT's advice

MIXTURES = ["gpt_oss", "mixtral", "qwen3_moe"]
LINEARS = {"target_modules": ["q_proj", "down_proj"]}
ERROR = 1e-4
_twin_of = cache(twin_of)


def models(kind):
    """A packed model and its twin."""
    return packed_copy(_twin_of(kind)), copy.deepcopy(_twin_of(kind))


def assert_same_training(packed, twin):
    assert list(trainable(packed)) == list(trainable(twin))
    assert_all_near(logits_and_gradients(packed), logits_and_gradients(twin), ERROR)


@pytest.mark.parametrize("kind", ["llama", "gpt2", *MIXTURES])
def test_peft_trains_adapters_as_on_the_dequantised_twin(kind):
    packed, twin = (adapted(model, lora(kind)) for model in models(kind))
    assert sum(".experts." in name for name in trainable(packed)) == 4 * (kind in MIXTURES)
    assert packed.get_nb_trainable_parameters() == twin.get_nb_trainable_parameters()
    assert_same_training(packed, twin)


@pytest.mark.parametrize("kind", ["llama", *MIXTURES])
def test_packed_weights_count_as_parameters_and_take_only_their_bytes(kind):
    packed, twin = models(kind)
    assert packed.num_parameters() == twin.num_parameters()
    held = [*packed.state_dict(keep_vars=True).values(), *packed.buffers()]
    assert packed.get_memory_footprint() == sum(t.nbytes for t in set(held))


@pytest.mark.parametrize("name", EXPERT_WEIGHTS)
def test_one_of_the_experts_weights_can_be_adapted_alone(name):
    config = {"target_modules": [], "target_parameters": [name]}
    assert_same_training(*(adapted(m, peft.LoraConfig(**config)) for m in models("gpt_oss")))


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_adapters_can_be_switched_combined_and_disabled(kind):
    pair = models(kind)
    plain = logits(pair[0])
    packed, twin = (adapted(model, lora(kind)) for model in pair)
    for model in (packed, twin):
        torch.manual_seed(2)
        model.add_adapter("second", lora(kind, r=2))
        model.set_adapter("second")
        perturb(model, seed=2)
    for active in (["second"], ["default"], ["default", "second"]):
        for model in (packed, twin):
            model.base_model.set_adapter(active)
        assert_same_training(packed, twin)
    with packed.disable_adapter():
        assert torch.equal(logits(packed), plain)
    assert torch.equal(logits(packed.unload()), plain)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_after_preparing_for_kbit_training(use_reentrant):
    packed, twin = (peft.prepare_model_for_kbit_training(m.bfloat16()) for m in models("mixtral"))
    packed.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_training(*(adapted(model, lora("mixtral")).train() for model in (packed, twin)))


def test_adapters_in_bfloat16_and_under_autocast():
    packed, twin = (adapted(model, lora("gpt_oss")) for model in models("gpt_oss"))
    packed, twin = (model.base_model.model.model.layers[0].mlp.experts for model in (packed, twin))
    x, index, weight = torch.randn(9, 64), torch.rand(9, 5).topk(2).indices, torch.rand(9, 2)
    want = twin(x, index, weight).detach()
    with torch.autocast("cpu", torch.bfloat16):
        lowered = packed(x, index, weight)
    for got in (lowered, packed.bfloat16()(x.bfloat16(), index, weight.bfloat16())):
        assert got.dtype == torch.bfloat16
        assert_near(got.detach().float(), want, 0.03)


@pytest.mark.parametrize("kind", MIXTURES)
@pytest.mark.parametrize("is_trained_packed", [False, True])
def test_an_adapter_moves_between_the_packed_model_and_the_dense(kind, is_trained_packed, tmp_path):
    source = adapted(models(kind)[not is_trained_packed], lora(kind))
    source.save_pretrained(tmp_path, save_embedding_layers=False)
    through_peft, through_transformers = (models(kind)[is_trained_packed] for _ in range(2))
    through_transformers.load_adapter(str(tmp_path))
    for model in (peft.PeftModel.from_pretrained(through_peft, tmp_path), through_transformers):
        assert_near(logits(model), logits(source), ERROR)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "mixtral"])
def test_transformers_adds_saves_and_loads_an_adapter_on_a_loaded_model(kind, tmp_path):
    packed, twin = models(kind)
    packed.save_pretrained(tmp_path / "model")
    loaded, again = (from_pretrained(tmp_path / "model") for _ in range(2))
    assert loaded.num_parameters() == twin.num_parameters()
    for model in (loaded, twin):
        torch.manual_seed(0)
        model.add_adapter(lora(kind))
        perturb(model)
    assert_same_training(loaded, twin)
    loaded.save_pretrained(tmp_path / "adapter")
    again.load_adapter(str(tmp_path / "adapter"))
    assert_near(logits(again), logits(twin), ERROR)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "mixtral"])
def test_quantize_leaves_adapters_trainable(kind):
    plain, twin = models(kind)
    twin = adapted(twin, lora(kind))
    packed = packed_copy(twin)
    assert sum(b.nbytes for b in packed.buffers()) == sum(b.nbytes for b in plain.buffers())
    assert_same_training(packed, twin)


def test_trainer_takes_the_same_steps(tmp_path):
    pair = [adapted(model, lora("mixtral")) for model in models("mixtral")]
    before = logits(pair[0])
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_steps": 2}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    for model in pair:
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert_near(logits(pair[0]), logits(pair[1]), ERROR)
    assert not torch.allclose(logits(pair[0]), before, atol=1e-2)


def _lora(**settings):
    return lambda: peft.LoraConfig(**LINEARS | settings)


def _tuner(name, **settings):
    return lambda: getattr(peft, f"{name}Config")(**LINEARS | settings)


WORKING = {
    **{init: _lora(init_lora_weights=init) for init in ("gaussian", "orthogonal", "nora", "mica")},
    **{name: _tuner(name) for name in ("LoHa", "LoKr", "OFT", "Vera", "HRA", "Miss", "Hira")},
    "DoRA": _lora(use_dora=True),
    "IA3": _tuner("IA3", feedforward_modules=["down_proj"]),
    "AdaLoRA": _tuner("AdaLora", total_step=10),
    "a whole module that is not packed": _lora(modules_to_save=["norm"]),
}
REFUSED = {
    **{init: _lora(init_lora_weights=init) for init in ("pissa", "pissa_niter_2", "olora")},
    **{name: _tuner(name) for name in ("Delora", "OSF", "Supertuning", "LNTuning")},
    "a whole packed layer": _lora(modules_to_save=["k_proj"]),
    "a module with packed layers": _lora(target_modules=["q_proj"], modules_to_save=["mlp"]),
    "a linear's parameter": _lora(target_modules=[], target_parameters=["q_proj.weight"]),
}


def test_an_adapter_for_the_biases_of_experts_is_refused_and_not_dropped():
    targets = {"target_modules": ["q_proj"], "target_parameters": ["down_proj", "down_proj_bias"]}
    with pytest.raises(NotImplementedError, match="biases of packed experts"):
        peft.get_peft_model(models("gpt_oss")[0], peft.LoraConfig(**targets))


def test_quantize_leaves_the_modules_that_peft_trains_whole():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"])
    model = peft.get_peft_model(models("llama")[1], config)
    before = list(trainable(model))
    assert {name.split(".")[5] for name in quantize_(model)} == {"self_attn"}
    assert list(trainable(model)) == before


@pytest.mark.parametrize("method", WORKING)
def test_other_methods_train_as_on_the_twin_and_do_not_merge(method):
    packed, twin = (adapted(model, WORKING[method]()) for model in models("llama"))
    assert_same_training(packed, twin)
    for safe_merge in (False, True):
        with pytest.raises(NotImplementedError, match="packed"):
            packed.merge_and_unload(safe_merge=safe_merge)
    assert_near(logits(packed), logits(twin), ERROR)


@pytest.mark.parametrize("method", REFUSED)
def test_a_method_that_cannot_work_is_refused_and_changes_no_result(method):
    packed, _ = models("llama")
    before = logits(packed)
    with pytest.raises(NotImplementedError, match="packed"):
        peft.get_peft_model(packed, REFUSED[method]())
    assert torch.equal(logits(packed), before)


@pytest.mark.parametrize("method", ["Shira", "Paca"])
def test_a_method_that_takes_data_for_values_as_it_runs_is_refused_then(method):
    model = peft.get_peft_model(models("llama")[0], _tuner(method)())
    with pytest.raises(NotImplementedError, match="packed bytes"):
        model(TOKENS)


@pytest.mark.parametrize("target", ["target_modules", "target_parameters"])
def test_merging_an_adapter_is_refused_with_a_way_out(target, tmp_path):
    packed, twin = models("gpt_oss")
    names = ["q_proj"] if target == "target_modules" else EXPERT_WEIGHTS
    model = adapted(packed, peft.LoraConfig(**{"target_modules": [], target: names}))
    before = logits(model)
    for safe_merge in (False, True):
        with pytest.raises(NotImplementedError, match=r"packed.*merge it into the original model"):
            model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), before)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    merged = peft.PeftModel.from_pretrained(twin, tmp_path).merge_and_unload()
    assert_near(logits(merged), before, ERROR)
    assert quantize_(merged)
