"""NVFP4 models as compressed-tensors, ModelOpt and Quark store them: they run, and save whole."""

import json
import re

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import formulas
import tilewright as tw
from checkpoints import assert_near, same_bytes
from small_models import (
    dense_model,
    edit_config,
    load_dense,
    logits,
    logits_in_transformers,
    packed_layers,
    read,
    write,
)
from tilewright.torch import from_pretrained, quantize_

E4M3 = torch.float8_e4m3fn
MODELOPT_FILE = "hf_quant_config.json"
_PROJECTION = re.compile(r"(_proj|w\d)\.weight")


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    assert [key for key in want if not same_bytes(got[key], want[key])] == []


@pytest.mark.filterwarnings("ignore::UserWarning:compressed_tensors")
def test_a_mix_from_compressed_tensors_own_compressor(tmp_path):
    model = dense_model("llama", tie_word_embeddings=False)
    targets = {
        "NVFP4A16": ["re:.*mlp.*_proj"],
        "MXFP4A16": ["re:.*o_proj"],
        "MXFP8A16": ["re:.*[qkv]_proj", "re:.*embed_tokens", "lm_head"],
    }
    groups = {name: preset_name_to_scheme(name, some) for name, some in targets.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weight, overall = layer.weight.detach(), None
            if hasattr(layer, "weight_global_scale"):
                overall = generate_gparam(weight.min(), weight.max())
                layer.weight_global_scale.copy_(overall)
            blocks = weight.unflatten(1, (-1, scheme.weights.group_size))
            scale, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights, overall)
            layer.weight_scale.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    assert from_pretrained(tmp_path).dtype == torch.bfloat16  # The config says float8.
    ours, stored = from_pretrained(tmp_path, dtype=torch.float32), read(tmp_path)
    assert len(packed_layers(ours)) == 16
    assert_near(logits(ours), logits_in_transformers(tmp_path), 0.02)  # It rounds to bfloat16.
    ours.save_pretrained(tmp_path / "again")
    assert_same_tensors(read(tmp_path / "again"), stored)
    assert torch.equal(logits_in_transformers(tmp_path / "again"), logits_in_transformers(tmp_path))


def _nvfp4(writer, key, weight):
    """Also rounds the weight in place. Each matrix has a tensor scale of its own."""
    data, scale, factor = formulas.nvfp4_quantize(weight.numpy())
    factor = torch.tensor(factor.item()) * (1 + torch.rand(()) / 4)
    if writer == "compressed-tensors":
        divisor = 1 / factor
        while 1 / (1 / divisor) == divisor:  # We want one that its reciprocal does not give back.
            divisor *= 1.003
        factor, parts = 1 / divisor, {"_global_scale": divisor[None]}
    else:
        stored = factor.bfloat16() if writer == "quark" else factor
        factor, parts = stored.float(), {"_scale_2": stored}
    weight.copy_(torch.from_numpy(formulas.nvfp4_dequantize(data, scale, factor.numpy())))
    parts["_packed" if writer == "compressed-tensors" else ""] = torch.from_numpy(data)
    parts["_scale"] = torch.from_numpy(scale).view(E4M3)
    return {key + ending: part.contiguous() for ending, part in parts.items()}


def _fp8(key, weight):
    scale = weight.abs().max() / 448
    data = (weight / scale).to(E4M3)
    weight.copy_(data.float() * scale)
    return {key: data, f"{key}_scale": scale}


def _mxfp8(key, weight):
    mx = tw.mx_quantize(weight, "e4m3")
    weight.copy_(tw.mx_dequantize(mx))
    return {key: mx.data.view(E4M3), f"{key}_scale": mx.scale}


def save(folder, kind, writer, others=None, extra=()):
    """Returns the logits of the same values, dense. `others` has encoders by patterns for keys."""
    dense_model(kind).save_pretrained(folder)
    plain, stored = read(folder), {}
    for key, weight in plain.items():
        other = next((f for pattern, f in (others or {}).items() if re.search(pattern, key)), None)
        if other or _PROJECTION.search(key):
            stored |= other(key, weight) if other else _nvfp4(writer, key, weight)
            stored |= {key.removesuffix("weight") + name: torch.rand(()) for name in extra}
        else:
            stored[key] = weight
    write(folder, plain)
    want = logits(load_dense(folder))
    write(folder, stored)
    return want


SETTINGS = {
    "compressed-tensors": {
        "format": "nvfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"group_size": 16}}},
    },
    "modelopt": {"quant_algo": "W4A16_NVFP4", "ignore": ["lm_head"]},
    "quark": {"global_quant_config": {"weight": [{"dtype": "fp4", "group_size": 16}]}},
}


@pytest.mark.parametrize("kind_", ["llama", "mixtral"])
@pytest.mark.parametrize("writer", SETTINGS)
def test_each_writers_layout_runs_and_is_saved_as_it_came(kind_, writer, tmp_path):
    want = save(tmp_path, kind_, writer)
    edit_config(tmp_path, quantization_config={"quant_method": writer} | SETTINGS[writer])
    model, stored = from_pretrained(tmp_path), read(tmp_path)
    assert len(packed_layers(model)) == {"llama": 14, "mixtral": 10}[kind_]
    assert_near(logits(model), want)
    model.save_pretrained(tmp_path)
    assert_same_tensors(read(tmp_path), stored)

    model.model.layers[1].self_attn.o_proj.weight_tensor_scale.mul_(2)
    model.save_pretrained(tmp_path)
    assert_near(logits(from_pretrained(tmp_path)), logits(model))


def test_modelopts_mix_with_its_settings_in_a_file_of_their_own(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    others = {"[qkv]_proj": _fp8, r"1\.block_sparse_moe.*w2": _mxfp8}
    want = save(source, "mixtral", "modelopt", others, extra=["input_scale"])
    cache = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.rand(()) for x in "kv"}
    write(source, stored := read(source) | cache)
    layers = {"model.layers.0.self_attn.o_proj": {"quant_algo": "NVFP4", "group_size": 16}}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}
    settings = {"quantization": settings | {"quantized_layers": layers}}
    (source / MODELOPT_FILE).write_text(json.dumps(settings))

    with pytest.warns(UserWarning, match=r"activations \(kv_cache_quant_algo, quant_algo\)"):
        model = from_pretrained(source)
    assert "format=nvfp4/e4m3" in repr(model.model.layers[1].mlp.experts)
    assert_near(logits(model), want)
    model.save_pretrained(copy)
    assert_same_tensors(read(copy), stored)
    assert json.loads((copy / MODELOPT_FILE).read_text()) == settings

    quantize_(model, embeddings=True)  # ModelOpt's settings no longer hold.
    model.save_pretrained(copy)
    assert not (copy / MODELOPT_FILE).exists()
    assert_near(logits(from_pretrained(copy)), logits(model))


@pytest.mark.parametrize(
    ("kind_", "is_k_first", "factors_shape"),
    [("gpt_oss", True, ()), ("gpt_oss", True, (5, 2)), ("mixtral", False, (5, 2))],
)
def test_experts_that_modelopt_leaves_fused(kind_, is_k_first, factors_shape, tmp_path):
    dense, stored = dense_model(kind_), {}
    dense.save_pretrained(tmp_path)
    for key, weight in dense.state_dict().items():
        if not key.endswith("_proj"):
            stored[key] = weight
            continue
        rows = weight.mT if is_k_first else weight
        data, scale, usual = formulas.nvfp4_quantize(rows.numpy())
        has_halves = "gate_up" in key and factors_shape
        by_row = factors = usual.max() * (1 + torch.rand(factors_shape[: 2 if has_halves else 1]))
        if has_halves:
            half = rows.shape[1] // 2
            by_row = (
                factors.tile(half) if kind_ == "gpt_oss" else factors.repeat_interleave(half, 1)
            )
        by_row = by_row[:, None] if by_row.ndim == 1 else by_row
        rows.copy_(torch.from_numpy(formulas.nvfp4_dequantize(data, scale, by_row.numpy())))
        data, scale = (torch.from_numpy(part) for part in (data, scale))
        data, scale = ((part.mT if is_k_first else part).contiguous() for part in (data, scale))
        stored |= {key: data, f"{key}_weight_scale": scale.view(E4M3)}
        stored |= {f"{key}_weight_scale_2": factors, f"{key}_input_scale": torch.rand(())}
    write(tmp_path, stored)
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt"})
    model = from_pretrained(tmp_path)
    assert len(packed_layers(model)) == 2
    assert_near(logits(model), logits(dense))
    model.save_pretrained(tmp_path)
    assert_same_tensors(read(tmp_path), stored)

    key = "model.layers.0.mlp.experts.down_proj_weight_scale"
    write(tmp_path, stored | {key: stored[key][:, 1:].contiguous()})
    with pytest.raises(ValueError, match="must have a scale for each block"):
        from_pretrained(tmp_path)


def test_experts_of_several_formats_in_one_stack_are_expanded(tmp_path):
    want = save(tmp_path, "mixtral", "modelopt", {r"0\.block_sparse_moe\.experts\.3": _mxfp8})
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt"})
    with pytest.warns(UserWarning, match=r"can replace 'model\.layers\.0\.mlp\.experts', so"):
        model = from_pretrained(tmp_path)
    assert_near(logits(model), want)
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(read(tmp_path / "again"), read(tmp_path))


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_pair_that_is_stored_twice_is_tied_if_it_is_equal(is_equal, tmp_path):
    save(tmp_path, "llama", "modelopt", {"embed_tokens": _mxfp8})
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt"})
    stored, want = read(tmp_path), logits(from_pretrained(tmp_path))
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    stored["lm_head.weight_scale"] = stored["model.embed_tokens.weight_scale"] + (not is_equal)
    write(tmp_path, stored)
    model = from_pretrained(tmp_path)
    assert (model.lm_head.weight_packed is model.model.embed_tokens.weight_packed) == is_equal
    assert torch.equal(logits(model), want * (1 if is_equal else 2))
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(read(tmp_path / "again"), stored)
