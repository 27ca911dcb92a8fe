"""`tilewright quantize`: which weights it packs, their values, and its report."""

import json
import math
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import tilewright as tw
from checkpoints import INDEX, same_bytes, save_sharded
from extras import needs
from quantizing import UP, rounded, save_layers, save_model, stored
from quantizing import in_small_pieces as in_small_pieces
from quantizing import quantize as quantize
from quantizing import refused as refused


def load_model(folder, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, dtype=torch.bfloat16, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def assert_decodes_alike(**options):
    """`out`, as transformers and compressed-tensors load it, against `in` with rounded weights."""
    needs("compressed_tensors")
    tensors, packed = stored("in"), tw.load_mx("out")
    for name, tensor in packed.items():
        tensors[name] = rounded(tensors[name]).float()
        assert np.array_equal(tw.mx_dequantize(tensor), tensors[name])
    save_sharded(tensors, Path("twin"), 1)
    shutil.copy("in/config.json", "twin")
    twin, theirs = load_model("twin"), load_model("out", **options)
    tokens = torch.randint(96, (2, 9))
    assert torch.equal(theirs(tokens).logits, twin(tokens).logits)
    assert all(torch.equal(theirs.get_parameter(name), p) for name, p in twin.named_parameters())


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"intermediate_size": 96, "tie_word_embeddings": True}, 13),
        ({"intermediate_size": 80, "attention_bias": True}, 11),
    ],
)
def test_compressed_tensors_decodes_the_same_model(quantize, settings, count):
    save_model("llama", **settings)
    assert len(quantize("in", "out", "--keep", "1.mlp.gate_proj")["layers"]) == count
    assert_decodes_alike()


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_experts_are_packed_all_alike_and_routers_stay(quantize):
    needs("compressed_tensors")
    save_model("mixtral", intermediate_size=32, num_key_value_heads=2, num_local_experts=3)
    assert len(quantize("in", "out")["layers"]) == 2 * (4 + 9)
    assert_decodes_alike(quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    report = quantize("in", "mixed", "--keep", "layers.1.*.experts.2.w1")
    reasons = [why for name, why in report["kept"].items() if "layers.1" in name]
    assert sorted(reasons) == ["--keep", *["like the other experts"] * 8, "router"]


def test_linear_layers_with_the_names_of_conv1d_are_not_transposed(quantize):
    model = save_model("gpt_bigcode")
    layers = quantize("in", "out")["layers"]
    assert len(layers) == 8
    for layer in layers:
        assert not layer["transposed"]
        assert layer["shape"] == list(model.get_parameter(layer["name"]).shape)


@pytest.mark.parametrize("has_config", [True, False])
def test_conv1d_weights_get_blocks_along_k(cli, has_config):
    model = save_model("gpt2")
    if not has_config:
        Path("in/config.json").unlink()
    status, out, err = cli("quantize", "in", "out", "--json")
    assert (status, out.count('"transposed": true'), "will refuse it" in err) == (0, 8, True)
    packed = tw.load_mx("out")
    assert len(packed) == 8
    for name, tensor in packed.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer.weight.data = rounded(layer.weight.data.T).T.float()
        x = torch.randn(3, tensor.k)
        torch.testing.assert_close(tw.mx_matmul(x, tensor.to("cpu")), layer(x) - layer.bias)


def test_where_shapes_do_not_tell_a_conv1d_the_config_must(quantize, refused):
    save_layers({"h.0.attn.c_proj.weight": torch.randn(64, 64)})
    assert "model_type" in refused("in", "out")
    for kind, transposed in [("gpt2", True), ("starcoder2", False)]:
        Path("in/config.json").write_text(json.dumps({"model_type": kind}))
        assert quantize("in", kind)["layers"][0]["transposed"] == transposed


@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [("float64", "ceil"), ("float32", "rceil"), ("float16", "even"), ("bfloat16", "floor")],
)
def test_values_and_errors(quantize, dtype, rounding):
    weight = (torch.randn(45, 96) * torch.randn(45, 1).exp()).to(getattr(torch, dtype))
    save_layers({UP: weight, UP.replace("0", "10"): torch.zeros(2, 32)})
    first, *_, zeros = quantize("in", "out", "--scale-rounding", rounding)["layers"]
    want = rounded(weight, rounding)
    assert np.array_equal(tw.mx_dequantize(tw.load_mx("out")[UP]), want)
    error = pytest.approx(((want - weight).norm() / weight.double().norm()).item(), 1e-5)
    described = {"name": UP, "shape": [45, 96], "transposed": False, "format": "mxfp4"}
    assert first == described | {"error": error}
    assert zeros["error"] == 0


def test_the_default_scales_are_those_of_compressed_tensors_and_lose_less_than_floor(quantize):
    needs("compressed_tensors")
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    blocks = save_layers({UP: torch.randn(64, 512).bfloat16()})[UP].unflatten(1, (-1, 32))
    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"]).weights
    theirs, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme)
    default, floor = quantize("in", "out"), quantize("in", "floor", "--scale-rounding", "floor")
    assert np.array_equal(tw.load_mx("out")[UP].scale, theirs.float().log2() + 127)
    assert default["layers"][0]["error"] < floor["layers"][0]["error"]


def test_all_else_is_kept_bit_for_bit(quantize):
    reasons = {
        "model.embed_tokens.weight": "embedding",
        "model.layers.0.SelfAttention.relative_attention_bias.weight": "embedding",
        "lm_head.weight": "output head",
        "model.layers.0.self_attn.q_norm.weight": "norm",
        "model.layers.0.mlp.router.weight": "router",
        "model.layers.0.mixer.A_log": "not a linear layer",
        "pooler.dense.weight": "outside the layers",
    }
    others = {name: torch.randn(4, 64).bfloat16() for name in reasons}
    for name, shape, reason in [
        ("model.layers.0.mlp.experts.down_proj", (2, 32, 32), "fused experts"),
        ("model.layers.0.conv.weight", (2, 32, 32), "not a linear layer"),
        ("model.layers.0.odd.weight", (32, 33), "K is not a multiple of 32"),
        ("model.layers.0.none.weight", (0, 32), "empty"),
    ]:
        others[name], reasons[name] = torch.randn(shape), reason
    others |= {"step": torch.tensor(7), "mask": torch.ones(3, 1, dtype=torch.bool)}
    others |= {"norm.weight": torch.tensor([math.nan, -0.0]).half()}
    others |= {"table": torch.ones(3).to(torch.float8_e4m3fn)}
    save_layers(others)
    assert quantize("in", "out")["kept"] == reasons
    written = stored("out")
    assert [name for name in others if not same_bytes(written[name], others[name])] == []
    assert len(written) == len(others) + 6
    index = json.loads(Path("out", INDEX).read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in written.values())
    assert index["weight_map"].keys() == written.keys()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_memory_holds_one_shards_packed_weights(quantize, monkeypatch, format):
    monkeypatch.setattr("tilewright._checkpoint.pieces.PIECE", 2**14)
    weight = torch.randn(2048, 1024).bfloat16()
    tensors = {UP.replace("0", str(i)): weight.clone() for i in range(4)}
    save_layers(tensors | {"embed.weight": weight}, shards=4)
    tracemalloc.start()
    quantize("in", "out", "--format", format)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.nbytes / 2


def test_names_are_plain_text(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # for the progress bar
    names = ["[red]é\x1b[2J.weight", "\t(.embed.weight"]
    save_file({name: torch.ones(1, 32) for name in names}, "[b]\a.safetensors")
    target = os.fsdecode(b"[i]\xe9")
    status, out, err = cli("quantize", "[b]\a.safetensors", target)
    assert status == 0
    assert r"1/1 [b]\x07.safetensors" in err
    for text in (r"[red]é\x1b[2J.weight", r"kept \t(.embed.weight", r"wrote [i]\udce9"):
        assert text in out
    assert list(tw.load_mx(target)) == names[:1]


def test_the_manual_shows_what_it_prints(cli):
    random = np.random.default_rng(0)
    shapes = {"embed_tokens": (512, 256), "layers.0.mlp.up_proj": (1024, 256)}
    shapes["layers.0.mlp.down_proj"] = (256, 1024)
    tensors = {f"{n}.weight": torch.tensor(random.normal(size=s)) for n, s in shapes.items()}
    save_sharded({name: tensor.bfloat16() for name, tensor in tensors.items()}, Path("tiny"), 1)
    manual = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text("utf-8")
    printed = cli("quantize", "tiny", "tiny-nvfp4", "--format", "nvfp4")[1]
    assert f"$ tilewright quantize tiny tiny-nvfp4 --format nvfp4\n{printed}```" in manual
