"""`accelerate` keeps a model's results, gradients and parameters."""

import copy
import pickle
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as original

from mhc_formulas import assert_near
from processes import run_python
from tilewright.torch import accelerate
from torch_checks import Recorder, assert_identical

TOKENS = torch.randint(3, 96, (2, 11), generator=torch.Generator().manual_seed(0))
REPLACED = [
    *(f"model.layers.{i}{part}" for i in range(2) for part in ("", ".attn_hc", ".ffn_hc")),
    "model.hc_head",
]


def deepseek(**settings):
    torch.manual_seed(0)
    config = transformers.DeepseekV4Config(
        vocab_size=96,
        hidden_size=40,
        moe_intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        head_dim=32,
        partial_rotary_factor=0.25,
        q_lora_rank=16,
        o_groups=2,
        o_lora_rank=16,
        n_routed_experts=4,
        num_experts_per_tok=2,
        index_n_heads=2,
        index_head_dim=16,
        sliding_window=4,
        layer_types=["heavily_compressed_attention", "compressed_sparse_attention"],
        compress_rates={"heavily_compressed_attention": 8, "compressed_sparse_attention": 4},
        mlp_layer_types=["hash_moe", "moe"],
        pad_token_id=2,
        **settings,
    )
    model = transformers.DeepseekV4ForCausalLM(config)
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.15)
    return model.eval()


def twins(device="cpu", **settings):
    before, after = deepseek(**settings).to(device), deepseek(**settings).to(device)
    assert accelerate(after) == REPLACED
    return before, after


def operators_run(model):
    with Recorder() as recorder:
        model(TOKENS)
    return [str(function).split(".")[1] for function, _ in recorder.calls]


EVERY_STEP = ["mhc_pre", "mhc_post"] * 4 + ["mhc_pre"]
UNUSUAL = {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "rms_norm_eps": 0.1}


@pytest.mark.parametrize(("settings", "checkpointing"), [({}, False), (UNUSUAL, True)])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # the name that 5.8 has too
def test_the_same_logits_states_and_gradients(on, settings, checkpointing):
    results, tokens = [], TOKENS.to(on.name)
    for model in twins(on.name, **settings):
        if checkpointing:
            model.train().gradient_checkpointing_enable()
        with Recorder() as recorder:
            out = model(tokens, labels=tokens, output_hidden_states=True, use_cache=False)
            out.loss.backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        results.append([out.logits, *out.hidden_states, *gradients])
    for want, got in zip(*results, strict=True):
        assert_near(got / want.norm().clamp(1e-4), want / want.norm().clamp(1e-4), 1e-4)
    called = [function for function, _ in recorder.calls]
    assert called.count(torch.ops.tilewright.mhc_pre.default) == (9 if checkpointing else 5)


def test_the_same_tokens(on):
    want, got = (
        model.generate(TOKENS.to(on.name), max_new_tokens=10, min_new_tokens=10, do_sample=False)
        for model in twins(on.name)
    )
    assert_identical(got, want)


def test_bfloat16_stays_near(on):
    before, after = twins(on.name)
    x = torch.randn(2, 5, 4, 40).to(on.name, torch.bfloat16)
    want, got = (model.bfloat16().model.layers[0].attn_hc(x) for model in (before, after))
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 0.01)
    want, got = (model(TOKENS.to(on.name)).logits for model in (before, after))
    assert got.dtype == want.dtype
    assert (got - want).abs().median() < 0.02 * want.abs().median()


def test_it_keeps_the_parameters_and_survives_copies_and_saving(tmp_path):
    model = deepseek()
    parameters, keys, random = (
        list(model.parameters()),
        list(model.state_dict()),
        torch.get_rng_state(),
    )
    assert operators_run(model) == []
    accelerate(model)
    assert accelerate(model) == []
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert_identical(torch.get_rng_state(), random)
    assert type(model.model.layers[0]).__name__ in model._no_split_modules

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert accelerate(loaded) == REPLACED
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert operators_run(other) == EVERY_STEP
        assert_identical(other(TOKENS).logits, model(TOKENS).logits)


def hook_as_a_device_map_does(module):
    module._old_forward = module.forward
    module.forward = lambda *args, **kwargs: module._old_forward(*args, **kwargs)


@pytest.mark.parametrize("removed", [False, True])
def test_it_reaches_under_the_hooks_of_a_device_map(removed):
    model = deepseek()
    for module in model.modules():
        hook_as_a_device_map_does(module)
        if removed:
            module.forward = vars(module).pop("_old_forward")
    accelerate(model)
    assert operators_run(model) == EVERY_STEP


def test_a_model_without_memory_yet():
    with torch.device("meta"):
        assert accelerate(transformers.DeepseekV4ForCausalLM(deepseek().config)) == REPLACED


def assert_refused(model, message):
    before = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=f"^accelerate: .*{message}.*; the model is unchanged$"):
        accelerate(model)
    assert [type(module) for module in model.modules()] == before


def test_nothing_to_replace():
    assert_refused(nn.Linear(2, 2), "Linear has no hyper-connections")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        accelerate("deepseek-ai/DeepSeek-V4")
    done = run_python(
        "import sys, torch, tilewright.torch\n"
        "try: tilewright.torch.accelerate(torch.nn.ReLU())\n"
        "except ValueError as error: print(error, 'transformers' in sys.modules)"
    )
    assert done.stdout.endswith("the model is unchanged False\n"), done.stderr


def test_too_many_streams():
    assert_refused(deepseek(hc_mult=9), "n from 1 to 8")


def test_modules_that_others_have_changed():
    model = deepseek()
    head = model.model.hc_head
    head.forward = lambda x: 2 * type(head).forward(head, x)
    assert_refused(model, "hc_head is subclassed or wrapped")
    hook_as_a_device_map_does(head)
    assert_refused(model, "hc_head is subclassed or wrapped")
    del head.forward, head._old_forward
    head.__class__ = type("Sharded", (type(head),), {})
    assert_refused(model, "hc_head is subclassed or wrapped")


# What a later version might do, given the present forward method.
CHANGES = {
    "HyperConnection": lambda forward, self, x: (lambda p, c, h: (p, c.mT, h))(*forward(self, x)),
    "HyperHead": lambda forward, self, x, mask: forward(self, x),
    "UnweightedRMSNorm": lambda forward, self, x: forward(self, x - x.mean(-1, keepdim=True)),
    "DecoderLayer": lambda forward, self, x, input_ids, **kwargs: forward(self, x, **kwargs),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_version_that_computes_something_else(name, monkeypatch):
    accelerate(deepseek())
    kind = getattr(original, f"DeepseekV4{name}")
    changed = partial(CHANGES[name], kind.forward)
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: changed(*args, **kwargs))
    assert_refused(deepseek(), f"from transformers {transformers.__version__}, cannot be patched")
