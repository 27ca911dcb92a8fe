"""A packed model and its dequantised twin, and ways to give both the same adapter."""

import copy

import peft
import torch
import transformers

import tilewright as tw
from small_models import TOKENS, VOCABULARY, dense_model
from tilewright.torch import quantize_

EXPERT_WEIGHTS = ["gate_up_proj", "down_proj"]
_QWEN = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_QWEN |= {"moe_intermediate_size": 32, "num_experts": 5, "num_experts_per_tok": 2}


def twin_of(kind):
    """A dense model whose weights packing does not change."""
    if kind == "qwen3_moe":
        config = transformers.Qwen3MoeConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **_QWEN)
        torch.manual_seed(0)
        config.initializer_range = 0.15
        model = transformers.Qwen3MoeForCausalLM(config).eval()
    else:
        model = dense_model(kind, num_hidden_layers=1)
    for name in quantize_(copy.deepcopy(model)):
        module = model.get_submodule(name)
        is_k_first = getattr(module, "is_transposed", kind == "gpt2")
        for leaf, weight in module.named_parameters():
            if "bias" not in leaf:
                rows = weight.detach().mT if is_k_first else weight.detach()
                rows.copy_(tw.mx_dequantize(tw.mx_quantize(rows, "e2m1")))
    return model


def packed_copy(twin, **options):
    model = copy.deepcopy(twin)
    assert quantize_(model, **options)
    return model


def lora(kind, **settings):
    """On every linear layer, and on the experts if there are any."""
    if kind == "gpt_oss":  # PEFT adds other mixtures' experts by itself
        settings["target_parameters"] = EXPERT_WEIGHTS
    return peft.LoraConfig(target_modules="all-linear", **{"r": 3, "lora_alpha": 5} | settings)


def trainable(model):
    return {name: p for name, p in sorted(model.named_parameters()) if p.requires_grad}


def perturb(model, seed=1):
    """A new adapter adds nothing, so one that is dropped would not show."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in trainable(model).values():
        parameter.data.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
    return model


def adapted(model, config):
    torch.manual_seed(0)
    return perturb(peft.get_peft_model(model, config)).eval()


def logits_and_gradients(model):
    model.zero_grad()
    out = model(TOKENS, labels=TOKENS, use_cache=False)
    out.loss.backward()
    return [out.logits.detach(), *(p.grad for p in trainable(model).values())]
