"""`tilewright scan` on safetensors and .npy files."""

import json
import math
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tilewright as tw
from checkpoints import INDEX, damaged_copies, save_sharded
from tilewright.torch import MXExperts, MXLinear


@pytest.fixture
def scan(cli, monkeypatch):
    """In pieces so small that every tensor has several. Returns the status and the report."""
    monkeypatch.setattr("tilewright.cli.scan.PIECE", 7)

    def run(*paths):
        status, out, _ = cli("scan", "--json", *paths)
        return status, json.loads(out)

    return run


def essence(report):
    keys = ("tensor", "nan_count", "inf_count", "first")
    return sorted(tuple(finding[key] for key in keys) for finding in report["findings"])


def test_every_float_dtype_of_safetensors(scan, tmp_path):
    values = torch.ones(5, 6)
    values[2, 3] = values[4, 5] = math.nan
    with_inf = values.index_put((torch.tensor(3), torch.tensor(0)), torch.tensor(-math.inf))
    has_inf = ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "complex64"]
    only_nan = ["float8_e4m3fn", "float8_e8m0fnu"]
    tensors = {
        name: (with_inf if name in has_inf else values).to(getattr(torch, name), copy=True)
        for name in has_inf + only_nan
    }
    others = {"clean": torch.ones(9), "empty": torch.ones(0, 2), "steps": torch.full((9,), -1)}
    save_file(tensors | others | {"scalar": torch.tensor(math.inf)}, tmp_path / "m", {"a": "b"})
    status, report = scan(tmp_path / "m")
    assert (status, report["tensors"], report["skipped"]) == (1, 11, 1)
    want = [(name, 2, int(name in has_inf), [2, 3]) for name in tensors]
    assert essence(report) == sorted([*want, ("scalar", 0, 1, [])])


def test_both_scales_of_nvfp4_are_read(scan, tmp_path):
    scale = torch.tensor([[1, 2], [math.nan, 3]]).to(torch.float8_e4m3fn)
    parts = {"weight": torch.full((2, 16), 0xFF, dtype=torch.uint8), "weight_scale": scale}
    save_file(parts | {"weight_scale_2": torch.tensor(math.inf)}, tmp_path / "m")
    status, report = scan(tmp_path / "m")
    assert (status, report["skipped"]) == (1, 1)
    assert essence(report) == [("weight_scale", 1, 0, [1, 0]), ("weight_scale_2", 0, 1, [])]


@pytest.mark.parametrize("key", ["up.weight_scale", "up_scales", "up.scales", "up.scale"])
def test_a_nan_scale_that_is_stored_as_a_byte(scan, tmp_path, key):
    every_byte = torch.arange(256, dtype=torch.uint8).view(16, 16)
    others = {name: every_byte.clone() for name in ("down.weight_packed", "image.grayscale")}
    save_file(others | {key: every_byte}, tmp_path / "m")
    status, report = scan(tmp_path / "m")
    assert (status, report["skipped"], essence(report)) == (1, 2, [(key, 1, 0, [15, 15])])


@pytest.mark.parametrize("format", ["e2m1", "nvfp4"])
def test_the_nan_scales_of_our_own_layers(scan, tmp_path, format):
    weight = torch.ones(2, 64, 32)
    weight[1, 5, 3] = math.inf
    gate_up, down, up = (tw.mx_quantize(w, format) for w in (weight, weight[:, 32:], weight[1]))
    layers = torch.nn.Sequential(MXLinear(up), MXExperts(gate_up, down))
    save_file(layers.state_dict(), tmp_path / "m")
    want = [("0.weight_scale", 1, 0, [5, 0]), ("1.gate_up_proj_scales", 1, 0, [1, 5, 0])]
    assert essence(scan(tmp_path / "m")[1]) == want


@pytest.mark.parametrize("has_index", [True, False])
def test_a_tensor_scale_in_another_shard_tells_that_bytes_are_e4m3(scan, tmp_path, has_index):
    scale = torch.tensor([[1, 2], [0x7F, 3]], dtype=torch.uint8)
    tensors = {"up.weight_scale": scale, "up.weight_tensor_scale": torch.ones(2)}
    first, _ = save_sharded(tensors | {"mx.weight_scale": scale.clone()}, tmp_path, 2)
    if not has_index:
        (tmp_path / INDEX).unlink()
    for path in (tmp_path, first):
        assert essence(scan(path)[1]) == [("up.weight_scale", 1, 0, [1, 0])]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", ">c16"])
def test_npy_in_any_order(scan, tmp_path, dtype, order):
    random = np.random.default_rng(0)
    values = random.choice([1, np.nan, np.inf], (4, 5, 6), p=[0.9, 0.06, 0.04])
    np.save(tmp_path / "x.npy", values.astype(dtype, order=order))
    first = np.argwhere(~np.isfinite(values))[0].tolist()
    status, report = scan(tmp_path / "x.npy")
    assert status == 1
    assert essence(report) == [("x", np.isnan(values).sum(), np.isinf(values).sum(), first)]


def test_a_sharded_folder(scan, cli, tmp_path):
    shards = {name: f"model-{name}.safetensors" for name in "ab"}
    for name, shard in shards.items():
        save_file({name: torch.ones(20)}, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}), "utf-8-sig")
    for clutter in ("config.json", "._model-a.safetensors"):
        (tmp_path / clutter).write_text("{}")
    for path in (tmp_path, index):
        assert cli("scan", path, tmp_path / shards["a"]) == (
            0,
            "NaN or Inf in 0 of 2 tensors, from 2 files\n",
            "1/2 model-a.safetensors\n2/2 model-b.safetensors\n",
        )
    (tmp_path / shards["b"]).unlink()
    status, report = scan(tmp_path)
    assert (status, report["errors"]) == (2, [f"{tmp_path / shards['b']}: no such file"])


def test_a_missing_shard_is_named_without_an_index(scan, tmp_path):
    shards = [tmp_path / f"model-0000{number}-of-00003.safetensors" for number in "123"]
    for shard in shards[::2]:
        save_file({shard.name: torch.ones(2)}, shard)
    status, report = scan(tmp_path)
    assert (status, report["files"], report["errors"]) == (2, 2, [f"{shards[1]}: no such file"])
    assert scan(shards[0])[0] == 0


@pytest.mark.parametrize("name", ["bad.safetensors", "bad.npy", "bad.safetensors.index.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: data[:20], lambda _: b"", lambda data: b"\xff" + data],
)
def test_a_damaged_file_is_named_and_the_rest_are_scanned(cli, tmp_path, name, damage):
    np.save(tmp_path / "good.npy", [np.nan])
    save_file({"x": torch.ones(9)}, tmp_path / "good.safetensors")
    good = tmp_path / ("good.npy" if name.endswith("npy") else "good.safetensors")
    (tmp_path / name).write_bytes(damage(good.read_bytes()))
    status, out, err = cli("scan", tmp_path)
    assert status == 2
    assert f"tilewright scan: {tmp_path / name}: " in err
    assert "good (float64 [1]): 1 NaN, 0 Inf, first at [0]" in out


def test_arrays_saved_one_after_another_are_not_called_clean(cli, tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        np.save(file, [1.0])
        np.save(file, [np.nan])
    status, out, err = cli("scan", tmp_path)
    assert (status, out, "a file of its own" in err) == (2, "", True)


def test_any_damage_to_a_npy_header_is_named_or_leaves_the_finding(cli, tmp_path):
    np.save(file := tmp_path / "x.npy", np.full((10, 9), np.nan, np.float32))
    for damaged in damaged_copies(file.read_bytes(), 70, np.random.default_rng(0)):
        file.write_bytes(damaged)
        status, out, err = cli("scan", file)
        assert (status, "90 NaN" in out) == (1, True) or f"scan: {file}: " in err


def test_what_it_cannot_judge_is_not_called_clean(cli, tmp_path):
    assert cli("scan", tmp_path)[:2] == (2, "")
    for dtype in ("V2", object):
        np.save(tmp_path / "x.npy", np.zeros(3, dtype))
        assert cli("scan", tmp_path)[:2] == (2, "")


def test_names_are_plain_text(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # for the progress bar
    save_file({"[red]é:x:\x1b[2J\n": torch.tensor([math.nan])}, tmp_path / "[b]\a.safetensors")
    status, out, err = cli("scan", tmp_path)
    assert status == 1
    assert r"[b]\x07.safetensors: [red]é:x:\x1b[2J\n (float32 [1])" in out
    assert r"1/1 [b]\x07.safetensors" in err


def test_memory_does_not_grow_with_the_file(cli, tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**25,))[-1] = np.inf
    tracemalloc.start()
    status, out, _ = cli("scan", tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (status, f"first at [{2**25 - 1}]" in out) == (1, True)
    assert peak < 2**23


def test_linked_folders_are_searched_once(scan, tmp_path):
    for folder in ("checkpoint", "elsewhere"):
        (tmp_path / folder).mkdir()
    np.save(tmp_path / "elsewhere/bad.npy", np.float32([1, np.nan]))
    (tmp_path / "checkpoint/part").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "checkpoint")
    status, report = scan(tmp_path / "checkpoint")
    assert (status, essence(report)) == (1, [("bad", 1, 0, [1])])
