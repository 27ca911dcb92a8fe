"""Random models in released layouts, written without tilewright, and ways to inspect a model."""

import contextlib
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from checkpoints import packed
from tilewright.torch import MXEmbedding, MXExperts, MXLinear

VOCABULARY = 96
TILE = 32
TOKENS = torch.randint(3, VOCABULARY, (2, 11), generator=torch.Generator().manual_seed(0))

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
_SIZES |= {"num_key_value_heads": 2, "intermediate_size": 96}
_MIXTURE = {"num_local_experts": 5, "num_experts_per_tok": 2}
SETTINGS = {
    "llama": _SIZES | {"tie_word_embeddings": True, "mlp_bias": True},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 32},
    "mixtral": _SIZES | _MIXTURE,
    "gpt_oss": _SIZES | _MIXTURE | {"sliding_window": 4, "swiglu_limit": 1.5},
    "deepseek_v4": {
        "hidden_size": 64,
        "moe_intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 32,
        "n_routed_experts": 11,
        "num_experts_per_tok": 3,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "sliding_window": 4,
        "swiglu_limit": 1.5,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "compress_rates": {"heavily_compressed_attention": 8, "compressed_sparse_attention": 4},
        "mlp_layer_types": ["hash_moe", "moe"],
    },
}
KINDS = list(SETTINGS)
SETTINGS["gemma3_text"] = _SIZES  # Its embedding scales the rows, and is tied.
SETTINGS["granitemoe"] = _SIZES | _MIXTURE  # Its experts are stored fused.
SETTINGS["jamba"] = _SIZES | {  # a Mamba layer with an MLP, then attention with experts
    "num_experts": 4,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "mamba_dt_rank": 32,
    "use_mamba_kernels": False,
}


def dense_model(kind, **settings):
    """No tensor keeps its first value, so that one that is not loaded shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | SETTINGS[kind] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.15)
        else:  # DeepSeek's table of experts for each token
            tensor.copy_(torch.rand(len(tensor), config.num_local_experts).topk(3).indices)
    return model.eval()


def _compressed_tensors(key, weight):
    if re.search(r"(_proj|c_attn|c_fc|w\d)\.weight", key):
        is_conv1d = ".c_" in key
        data, scale, values = packed(weight.T if is_conv1d else weight)
        weight.copy_(values.T if is_conv1d else values)
        return {f"{key}_packed": data, f"{key}_scale": scale}
    return {key: weight}


def _gpt_oss(key, weight):
    if key.endswith("_proj"):
        data, scale, values = packed(weight.mT)
        weight.copy_(values.mT)
        return {f"{key}_blocks": data.unflatten(2, (-1, 16)), f"{key}_scales": scale}
    return {key: weight}


# save_pretrained restores the other names by itself.
_DEEPSEEK_NAMES = {
    "model.": "",
    "embed_tokens": "embed",
    "hc_head.hc_": "hc_head_",
    "attn.norm": "attn.kv_norm",
}


def _deepseek(key, weight):
    for saved, released in _DEEPSEEK_NAMES.items():
        key = key.replace(saved, released)
    scale_key = key.removesuffix("weight") + "scale"
    if ".experts." in key:
        data, scale, values = packed(weight)
        weight.copy_(values)
        return {key: data.view(torch.int8), scale_key: scale.view(torch.float8_e8m0fnu)}
    if re.search(r"\.w[qo]_|attn\.wkv|shared_experts", key):
        rows, columns = (torch.arange(size) // TILE for size in weight.shape)
        scale = torch.randint(-9, -5, (rows[-1] + 1, columns[-1] + 1)).exp2()
        data = (weight / scale[rows][:, columns]).clamp(-448, 448).to(torch.float8_e4m3fn)
        weight.copy_(data.float() * scale[rows][:, columns])
        return {key: data, scale_key: scale.to(torch.float8_e8m0fnu)}
    return {key: weight}


_LAYOUTS = {
    "gpt_oss": (_gpt_oss, {"quant_method": "mxfp4"}),
    "deepseek_v4": (_deepseek, {"quant_method": "fp8", "weight_block_size": [TILE, TILE]}),
}
_COMPRESSED = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def read(folder):
    return {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}


def write(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_with_twin(model, folder, twin_folder):
    """The twin is a plain checkpoint with the values that the packed one stands for."""
    encode, quantization = _LAYOUTS.get(model.config.model_type, (_compressed_tensors, _COMPRESSED))
    model.save_pretrained(folder)
    model.save_pretrained(twin_folder)
    plain, stored = read(folder), {}
    for key, weight in plain.items():
        stored |= encode(key, weight)
    write(folder, stored)
    write(twin_folder, plain)
    edit_config(folder, quantization_config=quantization)


def load_dense(folder, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, use_kernels=False, output_loading_info=True, **options)
    assert not any(report.values())
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def logits_in_transformers(folder):
    """compressed-tensors decodes on the first call, into bfloat16, whatever the model's dtype."""
    model = load_dense(folder, dtype=torch.float32)
    with contextlib.suppress(RuntimeError):
        logits(model)
    return logits(torch.nn.Module.float(model))


def packed_layers(model):
    kinds = MXLinear | MXEmbedding | MXExperts
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def logits_and_gradient(model):
    """The gradient is that of the embedded tokens, so it passes through every layer."""
    seen = []
    embedding = model.get_input_embeddings()
    hook = embedding.register_forward_hook(lambda _, __, out: seen.append(out.requires_grad_()))
    out = model(TOKENS.to(model.device), labels=TOKENS.to(model.device), use_cache=False)
    hook.remove()
    return out.logits.detach().cpu(), torch.autograd.grad(out.loss, seen)[0].cpu()
