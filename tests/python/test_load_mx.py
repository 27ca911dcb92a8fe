"""The expected values come from the loaders of the libraries that own each layout."""

import json
import math
import os
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tilewright as tw
from checkpoints import INDEX, as_hub_snapshot, damaged_copies, save_sharded
from processes import run_python

E8M0, E4M3, FP4 = torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float4_e2m1fn_x2


def random_bytes(*shape, low=0, high=256):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)


def random_scales(*shape):
    return random_bytes(*shape, low=100, high=150)


def gpt_oss(name="mlp.experts.gate_up_proj", joint="_"):
    blocks, scales = random_bytes(3, 6, 2, 16), random_scales(3, 6, 2)
    stored = {f"{name}{joint}blocks": blocks, f"{name}{joint}scales": scales}
    return stored, name, convert_moe_packed_tensors(blocks, scales).mT


def deepseek(dtype=torch.int8):
    data, scale = random_bytes(6, 32).view(dtype), random_scales(6, 2).view(E8M0)
    stored = {"ffn.experts.0.w1.weight": data, "ffn.experts.0.w1.scale": scale}
    return stored, "ffn.experts.0.w1.weight", Fp8Dequantize(None)._dequantize_one(data, scale)


def compressed(format="mxfp4-pack-quantized", preset="MXFP4A16"):
    """The package both writes and reads it."""
    compressor = BaseCompressor.get_value_from_registry(format)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scale = (random_scales(6, 2) - 127.0).exp2()
    weight = (random_bytes(6, 64) / 20 - 6) * scale.repeat_interleave(32, 1)
    state = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    stored = {f"mlp.up_proj.{key}": tensor for key, tensor in state.items()}
    return stored, "mlp.up_proj.weight", compressor.decompress(state, scheme)["weight"]


def quark():
    """Quark and MiMo store the bytes of compressed-tensors under the plain name."""
    stored, name, want = compressed()
    return {key.removesuffix("_packed"): part for key, part in stored.items()}, name, want


def nvfp4(data_key, tensor_scale_key, tensor_scale, factor, rows=(6,)):
    """`factor` multiplies the rows. With few bits in it, every order of rounding agrees."""
    data, scale = random_bytes(*rows, 24), random_bytes(*rows, 3, low=1, high=0x7F).view(E4M3)
    parts = {data_key: data, "weight_scale": scale, tensor_scale_key: tensor_scale}
    codes = unpack_fp4_from_uint8(data.flatten(0, -2), math.prod(rows), 48, torch.float32)
    want = codes.view(*rows, 48) * scale.float().repeat_interleave(16, -1) * factor
    return {f"mlp.up.{key}": part for key, part in parts.items()}, "mlp.up.weight", want


def compressed_nvfp4():
    return nvfp4("weight_packed", "weight_global_scale", torch.tensor([64.0]), 1 / 64)


def modelopt(dtype=torch.float32):
    return nvfp4("weight", "weight_scale_2", torch.tensor(0.375, dtype=dtype), 0.375)


NVFP4_LAYOUTS = {
    "compressed-tensors NVFP4": compressed_nvfp4,
    "ModelOpt": modelopt,
    "Quark": lambda: modelopt(torch.bfloat16),
}
LAYOUTS = {
    "gpt-oss": gpt_oss,
    "gpt-oss original": lambda: gpt_oss("block.0.mlp.mlp1_weight", "."),
    "DeepSeek-V4": deepseek,
    "DeepSeek-V4 as F4": lambda: deepseek(FP4),
    "compressed-tensors": compressed,
    "Quark and MiMo": quark,
    "compressed-tensors MXFP8": lambda: compressed("mxfp8-quantized", "MXFP8A16"),
}
MXFP4_LAYOUTS = list(LAYOUTS)[:-1]
LAYOUTS |= NVFP4_LAYOUTS


def other_formats():
    return {
        "embed.weight": torch.ones(5, 64, dtype=torch.bfloat16),
        "norm.scale": torch.ones(3),
        "attn.wq_a.weight": random_bytes(256, 128).view(E4M3),
        "attn.wq_a.scale": random_scales(2, 1).view(E8M0),
        "int8.weight": random_bytes(4, 64).view(torch.int8),
        "int8.weight_scale": torch.ones(4, 1),
        "int4.weight": random_bytes(4, 64),
        "int4.weight_scale": torch.ones(4, 1),
        "int4.weight_scale_2": torch.ones(()),
        "fused.down_proj": random_bytes(2, 8, 4),
        "fused.down_proj_weight_scale": random_scales(2, 1, 4).view(E4M3),
        "fused.down_proj_weight_scale_2": torch.ones(()),
        "mask": random_bytes(3),
        "step": torch.tensor(7),
    }


def assert_holds(path, name, want):
    loaded = tw.load_mx(path)
    assert list(loaded) == [name]
    assert want.count_nonzero() > want.numel() / 2
    np.testing.assert_array_equal(tw.mx_dequantize(loaded[name]), want.float().numpy(), strict=True)


def assert_refused(path, *words, error=ValueError):
    with pytest.raises(error) as caught:
        tw.load_mx(path)
    assert [str(word) for word in words if str(word) not in str(caught.value)] == []


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_are_those_of_the_layouts_own_loader(tmp_path, file, layout):
    stored, name, want = LAYOUTS[layout]()
    save_file(stored | other_formats(), file)
    save_sharded(stored | other_formats(), tmp_path / "sharded", 3)
    for path in (file, str(file), tmp_path, tmp_path / "sharded", tmp_path / "sharded" / INDEX):
        assert_holds(path, name, want)
    snapshot = as_hub_snapshot(tmp_path / "sharded", tmp_path / "cache")
    assert_holds(snapshot, name, want)
    (snapshot / INDEX).unlink()
    assert_holds(snapshot, name, want)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_are_read_only_views_of_the_file(file, layout):
    stored, name, _ = LAYOUTS[layout]()
    save_file(stored, file)
    tensor = tw.load_mx(file)[name]
    with file.open("r+b") as opened:
        opened.seek(8 + int.from_bytes(opened.read(8), "little"))
        opened.write(b"\x2a" * sum(part.nbytes for part in stored.values()))
    for part in (tensor.data, tensor.scale):
        assert (part == 0x2A).all()
        assert not part.flags.writeable


def test_a_huge_tensor_is_not_read(file):
    rows, end = 2**18, 2**33
    header = {
        "w_blocks": {"dtype": "U8", "shape": [rows, 2048, 16], "data_offsets": [0, end]},
        "w_scales": {"dtype": "U8", "shape": [rows, 2048], "data_offsets": [end, end + end // 16]},
    }
    write_raw(file, header)
    os.truncate(file, file.stat().st_size + end + end // 16)
    tracemalloc.start()
    tensor = tw.load_mx(file)["w"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (tensor.shape, peak < 2**20) == ((rows, 65536), True)


def test_it_needs_neither_pytorch_nor_gguf(file):
    save_file(deepseek()[0], file)
    code = "import sys; sys.modules.update(torch=None, gguf=None); import tilewright as tw\n"
    code += f"print(*tw.load_mx({str(file)!r}).values())"
    assert run_python(code).stdout == "MXTensor(format='e2m1', shape=(6, 64))\n"


def test_clutter_in_a_folder_is_passed_over(tmp_path):
    stored, name, want = gpt_oss()
    folder = tmp_path / "modèle [1] *"
    save_sharded(stored, folder, 2)
    save_sharded(gpt_oss("w", ".")[0], folder / "original", 1)
    for clutter in ("._model-00001-of-00002.safetensors", "consolidated.safetensors", "m.gguf"):
        (folder / clutter).write_text("not weights")
    assert_holds(folder, name, want)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(tmp_path, encoding):
    stored, name, want = gpt_oss()
    save_sharded(stored, tmp_path, 2)
    text = json.dumps(json.loads((tmp_path / INDEX).read_text()), indent=2)
    (tmp_path / INDEX).write_text(text, encoding, newline="\r\n")
    assert_holds(tmp_path, name, want)


@pytest.mark.filterwarnings("error")
def test_a_single_file_does_not_hide_shards_silently(tmp_path):
    stored, name, want = gpt_oss()
    shards = save_sharded(gpt_oss("other")[0], tmp_path, 2)
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=f"reading model.safetensors.*{INDEX}"):
        assert_holds(tmp_path, name, want)
    for shard in shards:
        shard.unlink()
    assert_holds(tmp_path, name, want)
    for index in (json.dumps({"weight_map": dict.fromkeys(stored, "model.safetensors")}), "["):
        (tmp_path / INDEX).write_text(index)
        assert_holds(tmp_path, name, want)


def test_the_index_chooses_among_copies(tmp_path):
    stored, name, want = gpt_oss()
    shards = save_sharded(stored, tmp_path, 2)
    save_file(stored | {f"{name}_blocks": torch.zeros(3, 6, 2, 16).byte()}, shards[1])
    assert_holds(tmp_path, name, want)
    (tmp_path / INDEX).unlink()
    assert_refused(tmp_path, shards[1], shards[0].name, f"{name}_blocks")


@pytest.mark.parametrize("layout", MXFP4_LAYOUTS)
def test_a_missing_half_is_named(file, layout):
    stored, _, _ = LAYOUTS[layout]()
    for key, tensor in stored.items():
        save_file({key: tensor} | other_formats(), file)
        assert_refused(file, file, "lacks its", *stored)


@pytest.mark.parametrize("layout", NVFP4_LAYOUTS)
def test_a_missing_part_of_nvfp4_is_named(file, layout):
    stored, _, _ = LAYOUTS[layout]()
    for key in stored:
        save_file({k: part for k, part in stored.items() if k != key} | other_formats(), file)
        assert_refused(file, file, "lacks its", repr(key))


@pytest.mark.parametrize("layout", NVFP4_LAYOUTS)
@pytest.mark.parametrize(
    "wrong", [torch.ones(6), torch.ones(2), torch.ones(0), torch.ones(1).half(), random_bytes(1)]
)
def test_a_misshapen_tensor_scale_is_named(tmp_path, layout, wrong):
    stored, _, _ = LAYOUTS[layout]()
    data_key, _, key = stored
    shards = save_sharded(stored | {key: wrong}, tmp_path, 3)
    assert_refused(tmp_path, shards[2], repr(key), repr(data_key), "[] or [1]", "tensor scale")


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 1, 1)])
def test_stacked_matrices_keep_their_own_tensor_scales(file, shape):
    """There are as many matrices as rows, so a scale for each row would fit as well."""
    factors = torch.tensor([0.5, 1.5, 2, 7])
    stored, name, want = nvfp4(
        "weight", "weight_scale_2", factors.view(shape), factors.view(4, 1, 1), rows=(4, 4)
    )
    save_file(stored, file)
    assert_holds(file, name, want)


@pytest.mark.parametrize("layout", NVFP4_LAYOUTS)
def test_the_scales_of_activations_are_no_weights(file, layout):
    stored, name, want = LAYOUTS[layout]()
    keys = ["input_global_scale", "input_scale", "input_scale_2", "k_scale", "v_scale"]
    save_file(stored | {f"mlp.up.{key}": torch.tensor([3.0]) for key in keys}, file)
    assert_holds(file, name, want)


@pytest.mark.parametrize(
    ("layout", "changes", "cause"),
    [
        (modelopt, {"pre_quant_scale": torch.ones(48)}, "pre_quant_scale"),
        (modelopt, {"weight_global_scale": torch.ones(1)}, "weight_global_scale"),
        (modelopt, {"weight_scale": random_scales(6, 3)}, "no place in MXFP4"),
        (modelopt, {"weight": random_bytes(6, 20)}, "multiple of 16"),
        (modelopt, {"scale": random_scales(6, 2)}, "no place in MXFP4"),
        (compressed_nvfp4, {"weight_zero_point": random_bytes(6, 3)}, "weight_zero_point"),
    ],
)
def test_nothing_that_changes_nvfp4_is_dropped(file, layout, changes, cause):
    save_file(layout()[0] | {f"mlp.up.{key}": part for key, part in changes.items()}, file)
    assert_refused(file, file, "mlp.up.weight", cause)


@pytest.mark.parametrize("layout", NVFP4_LAYOUTS)
def test_the_quantize_command_refuses_nvfp4(cli, tmp_path, file, layout):
    save_file(LAYOUTS[layout]()[0] | {"mlp.down.weight": torch.ones(4, 32)}, file)
    status, _, errors = cli("quantize", file, tmp_path / "out")
    assert (status, "is quantised already" in errors) == (2, True)


@pytest.mark.parametrize("layout", [*MXFP4_LAYOUTS, *NVFP4_LAYOUTS])
@pytest.mark.parametrize(
    "change",
    [lambda s: s[..., :1], lambda s: s[1:], lambda s: s.mT, lambda s: torch.cat([s, s], -1)],
)
def test_shapes_that_disagree_are_named(tmp_path, layout, change):
    stored, _, _ = LAYOUTS[layout]()
    key = next(key for key in stored if "scale" in key)
    scale = change(stored[key].view(torch.uint8)).contiguous().view(stored[key].dtype)
    shards = save_sharded(stored | {key: scale}, tmp_path, 2)
    assert_refused(tmp_path, shards[list(stored).index(key)], *list(stored)[:2], list(scale.shape))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"w.weight_scale": random_bytes(6, 4).view(E4M3)}, "lacks its tensor scale"),
        ({"w.weight_packed": random_bytes(6, 32).view(torch.int32)}, "packed integers"),
        ({"w.weight_packed": random_bytes(6, 48)}, "[6, 3]"),  # MXFP6
        ({"w.weight_global_scale": torch.ones(1)}, "w.weight_global_scale"),
        ({"w.weight_tensor_scale": torch.ones(6)}, "w.weight_tensor_scale"),
        ({"w.weight_zero_point": random_bytes(6, 2)}, "w.weight_zero_point"),
        ({"w.weight_blocks": random_bytes(2, 16), "w.weight_scales": random_bytes(2)}, "both hold"),
    ],
)
def test_lookalikes_are_not_taken_for_mxfp4(file, changes, cause):
    stored = {"w.weight_packed": random_bytes(6, 32), "w.weight_scale": random_scales(6, 2)}
    save_file(stored | changes, file)
    assert_refused(file, file, "w.weight_packed", cause)


def test_a_missing_or_wrong_shard_is_named(tmp_path):
    stored, name, _ = gpt_oss()
    shards = save_sharded(stored, tmp_path, 2)
    shutil.copy(shards[0], shards[1])
    assert_refused(tmp_path, shards[1], f"{name}_scales")
    shards[1].unlink()
    assert_refused(tmp_path, shards[1], f"{name}_scales", error=FileNotFoundError)
    shards[1].symlink_to("a blob that was never downloaded")
    assert_refused(tmp_path, shards[1], f"{name}_scales", error=FileNotFoundError)
    shards[1].unlink()
    (tmp_path / INDEX).unlink()
    assert_refused(tmp_path, shards[1], error=FileNotFoundError)


def test_a_truncated_file_names_the_first_tensor_that_is_cut(file):
    stored, name, _ = gpt_oss()
    save_file(stored, file)
    for cut, key in [(1, "scales"), (36, "blocks")]:
        os.truncate(file, file.stat().st_size - cut)
        assert_refused(file, file, f"truncated: '{name}_{key}'")


def test_any_damage_gives_the_same_values_or_names_the_file(file):
    stored, _, want = gpt_oss("w")
    save_file(stored, file)
    content = file.read_bytes()
    header_bytes = 8 + int.from_bytes(content[:8], "little")
    for damaged in damaged_copies(content, header_bytes, np.random.default_rng(0)):
        file.write_bytes(damaged)
        try:
            outcome = tw.mx_dequantize(tw.load_mx(file)["w"])
        except ValueError as error:
            outcome = str(error)
        if isinstance(outcome, str):
            assert re.fullmatch(rf"{re.escape(str(file))}: [^\0-\x1f]+", outcome)
        else:
            assert np.array_equal(outcome, want.float())


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("w", {"shape": [1] * 10**5}, "'w' must have at most 32 axes"),
        ("w", {"shape": [2**40] * 10**5}, "'w' must have at most 32 axes"),
        ("w", {"shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}, "2^48 elements"),
        ("w", {"shape": [2**32, 2**32]}, "2^48 elements"),
        ("w", {"shape": [2]}, "'w' (U8 [2]) must have 2 bytes, got 1"),
        ("w", {"shape": ["1"]}, "not a readable"),
        ("w", {"dtype": {"U8": None}}, "not a readable"),
        ("w", {"dtype": "U7"}, "U7"),
        pytest.param("w" * 1025, {}, "at most 1024 characters", id="long name"),
    ],
)
def test_headers_past_the_limits(file, name, fields, cause):
    write_raw(file, {name: {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]} | fields}, b"\0")
    assert_refused(file, file, cause)


def test_files_past_the_size_limit(tmp_path, file):
    (tmp_path / INDEX).touch()
    file.write_bytes((2**26 + 1).to_bytes(8, "little"))
    for path in (tmp_path / INDEX, file):
        os.truncate(path, 2**27)
        assert_refused(path, path, f"at most {2**26} bytes")


@pytest.mark.parametrize(
    "index",
    [
        "",
        "[]",
        pytest.param("[" * 10**5, id="deep"),
        '{"weight_map": {}}',
        '{"weight_map": {"w": 1}}',
        '{"weight_map": {"w": "../model.safetensors"}}',
        '{"weight_map": {"w": "\\u0000"}}',
    ],
)
def test_a_bad_index_is_named(tmp_path, index):
    (tmp_path / INDEX).write_text(index)
    assert_refused(tmp_path, tmp_path / INDEX)


def test_what_is_no_checkpoint(tmp_path, file):
    assert_refused(file, file, error=FileNotFoundError)
    assert_refused(tmp_path, tmp_path, "got none")
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "regular file")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(tmp_path, file, "git lfs pull")
    torch.save({"w": torch.ones(3)}, tmp_path / "model.bin")
    assert_refused(tmp_path / "model.bin", "model.bin", "PyTorch")


def test_a_file_that_is_known_to_have_no_mx_tensor_gives_nothing(file):
    known = {k: v for k, v in other_formats().items() if not k.startswith(("int4", "fused"))}
    save_file(known | {"attn.bias": random_bytes(1, 1, 8, 8)}, file)
    assert tw.load_mx(file) == {}


@pytest.mark.parametrize(
    "unknown",
    [
        {"up.codes": random_bytes(6, 32).view(FP4)},
        {"up.qweight": random_bytes(6, 32), "up.exponents": random_scales(6, 2)},
        {"up.weight": random_bytes(6, 32), "up.weight_scale": torch.ones(6, 2)},
        {"up.weight": random_bytes(6, 32).view(torch.int8), "up.weight_scale": random_scales(6, 2)},
        {"up.weight": random_bytes(6, 64).view(E4M3), "up.weight_scale_inv": random_scales(6, 2)},
        {key: part for key, part in other_formats().items() if key.startswith("fused")},
    ],
)
def test_weights_in_an_unknown_layout_never_give_nothing(file, unknown):
    save_file(unknown | {"norm.weight": torch.ones(3)}, file)
    assert_refused(file, file, "unknown layout", next(iter(unknown)).partition(".")[0] + ".")


@pytest.mark.parametrize("part", ["pre_quant_scale", "weight_zero_point"])
def test_nothing_that_changes_quarks_mxfp4_is_dropped(file, part):
    save_file(quark()[0] | {f"mlp.up_proj.{part}": torch.ones(64)}, file)
    assert_refused(file, file, part, "no place in MXFP4")
