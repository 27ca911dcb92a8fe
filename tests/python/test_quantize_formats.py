"""`tilewright quantize` in NVFP4 and MXFP8, with packed embeddings, and with formats mixed."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import formulas
import tilewright as tw
from checkpoints import same_bytes, save_sharded
from extras import needs
from quantizing import UP, save_layers, save_model, stored
from quantizing import in_small_pieces as in_small_pieces
from quantizing import quantize as quantize
from quantizing import refused as refused
from tilewright._checkpoint.conversion import Conversion
from tilewright._checkpoint.layouts import COMPRESSED_LAYOUTS
from tilewright._checkpoint.rule import fused_group
from tilewright._rounding import round_weight

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ATTENTION = "model.layers.0.self_attn"


def settings_of(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def as_compressed_tensors_reads(folder, key):
    """By the scheme that its own matching finds for the module."""
    needs("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils.match import is_match

    name, settings, layer = key.removesuffix(".weight"), settings_of(folder), torch.nn.Linear(1, 1)
    groups = settings["config_groups"].values()
    (group,) = (g for g in groups if is_match(name, layer, g["targets"], settings["ignore"]))
    parts = {k.removeprefix(f"{name}."): v for k, v in stored(folder).items() if k.startswith(key)}
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    return compressor.decompress(parts, QuantizationScheme(**group))["weight"].float()


@pytest.mark.parametrize(("format", "most_error"), [("nvfp4", 0.09), ("mxfp8", 0.03)])
def test_compressed_tensors_reads_our_values_under_its_own_scheme(quantize, format, most_error):
    weight = (torch.randn(45, 96) / 50).bfloat16()
    save_layers({UP: weight})
    layer, *_ = quantize("in", "out", "--format", format)["layers"]
    theirs = as_compressed_tensors_reads("out", UP)
    assert np.array_equal(tw.mx_dequantize(tw.load_mx("out")[UP]), theirs)
    error = ((theirs - weight).norm() / weight.float().norm()).item()
    assert (layer["format"], layer["error"]) == (format, pytest.approx(error, 1e-4))
    assert error < most_error

    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    (group,) = settings_of("out")["config_groups"].values()
    preset = preset_name_to_scheme(f"{format.upper()}A16", ["Linear"]).weights
    assert QuantizationArgs(**group["weights"], zp_dtype=preset.zp_dtype) == preset


@pytest.mark.parametrize(
    ("asked", "rounding"), [([], "rceil"), (["--scale-rounding=floor"], "floor")]
)
def test_mxfp8_saturates_nothing_unless_asked(quantize, asked, rounding):
    weight = save_layers()[UP].numpy()
    assert quantize("in", "out", "--format", "mxfp8", *asked)["scale_rounding"] == rounding
    data, scale = formulas.mx_quantize(weight, "e4m3", rounding)
    packed = tw.load_mx("out")[UP]
    assert np.array_equal(packed.data, data)
    assert np.array_equal(packed.scale, scale)


def test_nvfp4_has_blocks_of_16_and_no_scale_rounding(quantize, refused):
    odd = UP.replace("up", "down")
    save_layers({UP: torch.randn(8, 48), odd: torch.randn(8, 40)})
    assert quantize("in", "out", "--format", "nvfp4")["kept"] == {odd: "K is not a multiple of 16"}
    assert tw.load_mx("out")[UP].shape == (8, 48)
    assert "NVFP4 searches" in refused("in", "new", "--format", "nvfp4", "--scale-rounding", "even")


def test_fused_layers_share_a_tensor_scale_across_shards(quantize):
    experts = "model.layers.1.block_sparse_moe.experts"
    groups = [
        [f"{ATTENTION}.{part}_proj" for part in "qkv"],
        [f"{ATTENTION}.o_proj"],
        [f"{ATTENTION}.q_a_proj", f"{ATTENTION}.kv_a_proj_with_mqa"],
        [f"{experts}.0.w1", f"{experts}.0.w3"],
        [f"{experts}.1.w1", f"{experts}.1.w3"],
        [f"{experts}.1.w2"],
    ]
    names = [name for group in groups for name in group]
    save_layers({f"{name}.weight": torch.randn(20, 64) * 4**i for i, name in enumerate(names)})
    report = quantize("in", "out", "--format", "nvfp4")
    assert max(layer["error"] for layer in report["layers"]) < 0.1
    tensors = stored("out")
    scales = [{tensors[f"{name}.weight_global_scale"].item() for name in group} for group in groups]
    assert list(map(len, scales)) == [1] * len(groups)
    assert len(set.union(*scales)) == len(groups)


def test_only_neighbours_are_fused():
    apart = [
        "0.attn.q_proj",
        "1.attn.k_proj",
        "0.cross_attn.v_proj",
        "0.attn.freq_proj",
        "0.attn.w2",
    ]
    assert len(set(map(fused_group, apart))) == len(apart)


@pytest.mark.parametrize("head", ["absent", "copy", "different", "untied"])
def test_a_tied_pair_is_stored_once(quantize, head):
    tensors = {EMBEDDING: torch.randn(50, 64)}
    if head != "absent":
        tensors[HEAD] = tensors[EMBEDDING].clone()
    if head == "different":
        tensors[HEAD][49, 63] += 1
    config = {"model_type": "llama", "tie_word_embeddings": head != "untied"}
    save_layers(tensors, config, shards=3 + len(tensors))
    report = quantize("in", "out", "--format", "nvfp4", "--embeddings")
    assert report["tied"] == ({HEAD: EMBEDDING} if head == "copy" else {})
    assert report["transformers_refuses"] == (head != "untied")

    want = {}
    for key in tensors.keys() - report["tied"].keys():
        want |= {key: torch.float8_e4m3fn, f"{key}_scale": torch.uint8}
        parts = formulas.mx_quantize(tensors[key].numpy(), "e4m3", "rceil")
        values = formulas.mx_dequantize(*parts, "e4m3", 64)
        assert np.array_equal(as_compressed_tensors_reads("out", key), values)
    assert {key: t.dtype for key, t in stored("out").items() if "layers" not in key} == want


def test_a_tied_pair_stays_whole_if_half_must(quantize):
    table = torch.randn(50, 64)
    save_layers({EMBEDDING: table, HEAD: table.clone()}, {"tie_word_embeddings": True})
    kept = quantize("in", "out", "--embeddings", "--keep", "lm_head")["kept"]
    assert kept == {EMBEDDING: "--keep", HEAD: "--keep"}
    save_layers({EMBEDDING: table}, {"model_type": "of_tomorrow"})
    assert "only transformers" in quantize("in", "unknown", "--embeddings")["kept"][EMBEDDING]


def test_gpt_oss_has_only_its_own_layout(quantize, refused):
    tensors = {"model.layers.0.mlp.experts.down_proj": torch.randn(2, 32, 32)}
    save_layers(tensors | {EMBEDDING: torch.randn(8, 32)}, {"model_type": "gpt_oss"})
    assert "use --format mxfp4" in refused("in", "out", "--format", "nvfp4")
    quantize("in", "out")
    Path("out/logs").mkdir()
    assert len(quantize("in", "out", "--force")["layers"]) == 1


def write(conversion, formats):
    """With these weights packed beforehand, at twice their values."""
    ready = {
        key: round_weight(2 * conversion.rows(key), format, "floor")
        for key, format in formats.items()
    }
    Path("out").mkdir(exist_ok=True)
    conversion.write(Path("out"), ready=ready)
    return ready


def test_ready_weights_choose_their_own_formats():
    experts = "model.layers.3.feed_forward.experts"
    fused = torch.randn(2, 32, 128)
    save_layers({f"{experts}.gate_up_proj": fused}, {"model_type": "llama4_text"})
    conversion = Conversion(Path("in"), format="nvfp4")
    assert np.array_equal(conversion.rows(f"{experts}.1.up_proj.weight"), fused[1, :, 64:].T)
    formats = {key: "e4m3" for key in conversion.formats if key.startswith(experts)}
    ready = write(conversion, formats | {UP: "e2m1", UP.replace("0", "1"): "nvfp4"})
    packed = tw.load_mx("out")
    assert (settings_of("out")["format"], len(packed)) == ("mixed-precision", 7)
    for key, weight in packed.items():
        want = tw.mx_dequantize(ready.get(key, weight))
        assert np.array_equal(as_compressed_tensors_reads("out", key), want)


@pytest.mark.parametrize(
    ("formats", "cause"),
    [
        ({f"{ATTENTION}.q_proj.weight": "e4m3"}, "must share their format"),
        ({f"{ATTENTION}.q_proj.weight": "nvfp4"}, "and tensor scale"),
        ({"model.layers.0.experts.0.w2.weight": "e4m3"}, "must have one format"),
        ({UP: "e4m3"}, "not a multiple of 32"),
        ({UP.replace("0", "1"): "e5m2"}, "no such format"),
    ],
)
def test_ready_weights_that_loaders_would_misread_are_refused(formats, cause):
    names = [f"{ATTENTION}.q_proj", f"{ATTENTION}.k_proj"]
    names += [f"model.layers.0.experts.{expert}.w2" for expert in "01"]
    save_layers({f"{name}.weight": torch.ones(4, 32) for name in names} | {UP: torch.ones(4, 48)})
    with pytest.raises(ValueError, match=re.escape(cause)):
        write(Conversion(Path("in"), format="nvfp4"), formats)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_fused_experts_are_dealt_out_each_with_its_tensor_scale(kind):
    weight = tw.mx_quantize(np.random.default_rng(0).normal(size=(2, 8, 32)).astype("f"), "nvfp4")
    parts = [kind(part) for part in (weight.data, weight.scale, weight.tensor_scale)]
    layout = COMPRESSED_LAYOUTS["nvfp4"]
    dealt = layout.dealt_out([f"{name}.weight" for name in "abcd"], *parts)
    assert "float8_e4m3fn" in str(dealt["c.weight_scale"].dtype)
    assert np.array_equal(dealt["c.weight_packed"], weight.data[1, :4])
    assert np.array_equal(dealt["c.weight_global_scale"], 1 / weight.tensor_scale[1])
    with pytest.raises(ValueError, match="one tensor scale"):
        layout.dealt_out(["all.weight"], *parts)


def test_a_tied_pair_of_which_only_the_head_is_stored(quantize):
    model = save_model("llama", "whole", tie_word_embeddings=True, intermediate_size=32)
    tensors = {key.replace(EMBEDDING, HEAD): tensor for key, tensor in stored("whole").items()}
    save_sharded(tensors, Path("in"), 1)
    model.config.save_pretrained("in")
    for folder in ("in", "whole"):
        quantize(folder, f"{folder}-packed", "--embeddings")
    got, want = stored("in-packed"), stored("whole-packed")
    assert got.keys() == want.keys()
    assert same_bytes(got[EMBEDDING], want[EMBEDDING])


def test_a_copy_under_an_unknown_name_is_not_left_behind(quantize):
    table = torch.randn(50, 64)
    save_layers({EMBEDDING: table, "decoder.weight": table.clone()})
    assert "only transformers" in quantize("in", "out", "--embeddings")["kept"][EMBEDDING]
