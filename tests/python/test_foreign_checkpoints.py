"""Checkpoints in the layouts of other writers: they load, and a save gives them back whole."""

import json
import re
import warnings

import pytest
import torch

import small_models
import tilewright as tw
from checkpoints import assert_near, packed, same_bytes
from small_models import dense_model, logits, packed_layers, read, write
from tilewright.torch import from_pretrained, quantize_

FP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
QUARK = {"quant_method": "quark", "exclude": ["lm_head"], "export": {"pack_method": "reorder"}}
MIMO = {"quant_method": "fp8", "store_dtype": "mxfp4", "weight_block_size": [128, 128]}


def compressed_tensors(**group):
    groups = {"group_0": {"targets": ["Linear"], "weights": FP4} | group}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def as_mxfp4(key, weight, ending="_packed"):
    """Also rounds the weight in place."""
    data, scale, values = packed(weight)
    weight.copy_(values)
    return {key + ending: data, f"{key}_scale": scale}


def save(model, folder, encode, settings):
    """`encode` returns what to store for a tensor, or None for the tensor itself."""
    model.save_pretrained(folder)
    tensors = {}
    for key, weight in model.state_dict().items():
        tensors |= encode(key, weight) or {key: weight}
    write(folder, {key: tensor.clone().contiguous() for key, tensor in tensors.items()})
    small_models.edit_config(folder, quantization_config=settings)


def assert_saved_as_it_came(model, folder):
    tensors, settings = read(folder), settings_in(folder)
    model.save_pretrained(folder)
    saved = read(folder)
    assert saved.keys() == tensors.keys()
    assert [key for key in saved if not same_bytes(saved[key], tensors[key])] == []
    saved_settings = settings_in(folder)
    assert set(saved_settings.pop("ignore", ())) >= set(settings.pop("ignore", ()))
    assert saved_settings.items() >= settings.items()


def llama():
    return dense_model("llama", tie_word_embeddings=False)


@pytest.mark.parametrize("settings", [QUARK, MIMO], ids=["Quark", "MiMo"])
def test_packed_bytes_under_the_weights_own_name(settings, tmp_path):
    dense = llama()
    save(dense, tmp_path, lambda k, w: "_proj.weight" in k and as_mxfp4(k, w, ""), settings)
    model = from_pretrained(tmp_path)
    assert len(packed_layers(model)) == 14
    assert_near(logits(model), logits(dense))
    assert_saved_as_it_came(model, tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "is_folded"),
    [
        ({"name": "rotation"}, False),
        ({"name": "quarot", "online_r1_rotation": False, "r3": False, "r4": True}, False),
        ({"name": "rotation", "online_r1_rotation": False, "r3": False, "r4": False}, True),
        ({"name": "autosmoothquant"}, True),
    ],
)
def test_a_rotation_that_must_run_with_the_model_is_refused(algorithm, is_folded, tmp_path):
    dense, settings = llama(), QUARK | {"algo_config": [algorithm]}
    save(dense, tmp_path, lambda k, w: "_proj.weight" in k and as_mxfp4(k, w, ""), settings)
    if is_folded:
        assert_near(logits(from_pretrained(tmp_path)), logits(dense))
    else:
        with pytest.raises(ValueError, match="rotates activations"):
            from_pretrained(tmp_path)


def as_fp8(key, weight, tile):
    if tile == "mxfp8":
        mx = tw.mx_quantize(weight, "e4m3")
        weight.copy_(tw.mx_dequantize(mx))
        return {key: mx.data.view(torch.float8_e4m3fn), f"{key}_scale": mx.scale.view(torch.uint8)}
    rows, columns = (
        torch.arange(size) // step for size, step in zip(weight.shape, tile, strict=True)
    )
    scale = torch.rand(rows[-1] + 1, columns[-1] + 1) / 100 + 0.01
    data = (weight / scale[rows][:, columns]).to(torch.float8_e4m3fn)
    weight.copy_(data.float() * scale[rows][:, columns])
    return {key: data, f"{key}_scale": scale.squeeze() if scale.numel() == 1 else scale}


def save_mixed(folder, tile):
    def encode(key, weight):
        if "_proj.weight" in key:
            return as_mxfp4(key, weight) if "mlp" in key else as_fp8(key, weight, tile)
        return None

    dense, settings = llama(), compressed_tensors(targets=["re:.*mlp.*"])
    fp8 = {"num_bits": 8, "type": "float", "block_structure": [24, 16]}
    settings["config_groups"]["fp8"] = {"targets": ["re:.*self_attn.*"], "weights": fp8}
    save(dense, folder, encode, settings)
    return dense


@pytest.mark.parametrize("tile", [(999, 999), (1, 999), (24, 16), "mxfp8"], ids=str)
def test_fp8_beside_mxfp4(tile, tmp_path):
    dense = save_mixed(tmp_path, tile)
    assert_near(logits(from_pretrained(tmp_path)), logits(dense))
    assert_saved_as_it_came(from_pretrained(tmp_path), tmp_path)


def test_tiles_of_an_unstated_size_are_not_guessed(tmp_path):
    save_mixed(tmp_path, (8, 8))
    small_models.edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match=r"config\.json gives the size of the tiles"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("change", ["a weight that was FP8", "more packed layers"])
def test_a_model_that_has_changed_is_saved_as_it_is_now(change, tmp_path):
    save_mixed(tmp_path, (1, 999))
    model, settings = from_pretrained(tmp_path), settings_in(tmp_path)
    if change == "more packed layers":
        assert len(quantize_(model)) == 8
    else:
        model.model.layers[1].self_attn.q_proj.weight.detach()[3, 5] += 1
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    assert settings_in(tmp_path)["source_quantization_config"] == settings
    assert settings_in(tmp_path)["config_groups"]["group_0"]["targets"] == ["Linear"]


def test_settings_and_scales_for_activations_are_announced_and_kept(tmp_path):
    dense, settings = llama(), compressed_tensors(input_activations=FP4)
    save(
        dense,
        tmp_path,
        lambda key, weight: "_proj.weight" in key and as_mxfp4(key, weight),
        settings | {"kv_cache_scheme": {"num_bits": 8}, "version": "0.1"},
    )
    names = ("k_scale", "v_scale", "q_proj.input_scale", "k_proj.output_scale")
    scales = {f"model.layers.1.self_attn.{name}": torch.rand(1) for name in names}
    write(tmp_path, read(tmp_path) | scales)
    with pytest.warns(UserWarning, match=r"activations \(input_activations, kv_cache_scheme\)"):
        model = from_pretrained(tmp_path)
    assert_near(logits(model), logits(dense))
    assert_saved_as_it_came(model, tmp_path)


def one_by_one(key, fused, is_gpt_oss, encode):
    """As llm-compressor stores the experts of a model whose own checkpoints are fused."""
    if not (found := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", key)):
        return None
    tensors = {}
    for expert, rows in enumerate(fused.mT if is_gpt_oss and not found[3] else fused):
        halves = (rows[::2], rows[1::2]) if is_gpt_oss else rows.chunk(2)
        parts = {"down": rows} if found[2] == "down" else {"gate": halves[0], "up": halves[1]}
        for part, piece in parts.items():
            stem = f"{found[1]}.{expert}.{part}_proj"
            stored = not found[3] and encode(f"{stem}.weight", piece)
            tensors |= stored or {f"{stem}.{'bias' if found[3] else 'weight'}": piece}
    return tensors


@pytest.mark.parametrize("kind_", ["gpt_oss", "granitemoe"])
@pytest.mark.parametrize("left_dense", ["nothing", r"layers\.0", r"layers\.0.*experts\.2"])
def test_experts_stored_one_by_one_in_a_model_that_is_fused(kind_, left_dense, tmp_path):
    def encode(key, weight):
        return not re.search(left_dense, key) and as_mxfp4(key, weight)

    dense = dense_model(kind_, tie_word_embeddings=False)
    is_gpt_oss = kind_ == "gpt_oss"
    save(dense, tmp_path, lambda k, w: one_by_one(k, w, is_gpt_oss, encode), compressed_tensors())
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = from_pretrained(tmp_path)
    assert len(said) == ("experts" in left_dense)
    assert len(packed_layers(model)) == (2 if left_dense == "nothing" else 1)
    assert_near(logits(model), logits(dense))
    assert_saved_as_it_came(model, tmp_path)


def test_experts_that_no_packed_layer_computes_are_expanded(tmp_path):
    dense = dense_model("mixtral", hidden_act="gelu")
    small_models.save_with_twin(dense, tmp_path / "packed", tmp_path / "twin")
    with pytest.warns(UserWarning, match=r"can replace 'model\.layers\.0\.mlp\.experts' and 1"):
        model = from_pretrained(tmp_path / "packed")
    assert_near(logits(model), logits(small_models.load_dense(tmp_path / "twin")))


@pytest.mark.parametrize("codes", [torch.int8, torch.float4_e2m1fn_x2], ids=str)
def test_deepseek_keeps_its_layout_and_its_draft_layer(codes, tmp_path):
    folder = tmp_path / "packed"
    small_models.save_with_twin(dense_model("deepseek_v4"), folder, tmp_path / "twin")
    tensors = {k: t.view(codes) if t.dtype == torch.int8 else t for k, t in read(folder).items()}
    draft = {
        k.replace("layers.1", "mtp.0"): t.clone() for k, t in tensors.items() if "layers.1" in k
    }
    write(folder, tensors | draft)
    model = from_pretrained(folder)
    assert_saved_as_it_came(model, folder)
    assert quantize_(model)
    model.save_pretrained(folder)
    saved = read(folder)
    assert [key for key in draft if not same_bytes(saved[key], draft[key])] == []
    assert torch.equal(logits(from_pretrained(folder)), logits(model))


def test_a_draft_layer_that_transformers_passed_over_survives_a_save_over_it(tmp_path):
    dense_model("deepseek_v4").save_pretrained(tmp_path)
    draft = {"mtp.0.attn.wkv.weight": torch.randn(32, 64)}
    write(tmp_path, read(tmp_path) | draft)
    model = small_models.load_dense(tmp_path)
    quantize_(model)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert torch.equal(read(tmp_path)["mtp.0.attn.wkv.weight"], *draft.values())
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


def test_the_head_of_another_task_is_passed_over_and_kept(cli, tmp_path):
    dense_model("llama").save_pretrained(tmp_path / "dense")
    other = {"value_head.dense.weight": torch.randn(4, 64), "value_head.dense.bias": torch.randn(4)}
    write(tmp_path / "dense", read(tmp_path / "dense") | other)
    assert cli("quantize", tmp_path / "dense", tmp_path / "packed")[0] == 0
    assert_saved_as_it_came(from_pretrained(tmp_path / "packed"), tmp_path / "packed")
