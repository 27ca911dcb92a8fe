"""`tilewright quantize`: where IN may come from, which files come along, and what it refuses."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tilewright as tw
from checkpoints import INDEX, as_hub_snapshot
from quantizing import UP, contents, save_layers
from quantizing import in_small_pieces as in_small_pieces
from quantizing import quantize as quantize
from quantizing import refused as refused


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_and_tokenizer_are_copied_out_of_a_hub_snapshot(cli, encoding):
    save_layers()
    config = {"name": "modèle 模型", "limit": [0, math.inf], "nested": {"eps": 1e-05}}
    Path("in/config.json").write_text(json.dumps(config, ensure_ascii=False), encoding)
    copied = ["tokenizer.json", "tokenizer.model", "merges.txt", "chat_template.jinja", "LICENSE"]
    for name in [*copied, "pytorch_model.bin", "pytorch_model.bin.index.json", ".gitattributes"]:
        Path("in", name).write_bytes(b"\xff\r\n" + name.encode())
    snapshot = as_hub_snapshot(Path("in"), Path("cache"))
    copied.append("additional_chat_templates/tools.jinja")
    (snapshot / copied[-1]).parent.mkdir()
    (snapshot / copied[-1]).write_text("{{ tools }}")
    before = contents("cache")
    status, _, progress = cli("quantize", snapshot, "new/out")
    shards = [f"model-0000{number}-of-00003.safetensors" for number in "123"]
    assert (status, progress) == (0, "".join(f"{s[10]}/3 {s}\n" for s in shards))
    assert contents("cache") == before

    files = {str(name): data for name, data in contents("new/out").items() if data}
    assert files.keys() == {*copied, *shards, INDEX, "config.json"}
    assert all(files[name] == before[Path("snapshots/0123abc", name)] for name in copied)
    written = json.loads(files["config.json"])
    assert written.pop("quantization_config")["format"] == "mxfp4-pack-quantized"
    assert written == config
    modes = {Path("new/out", name).lstat().st_mode for name in files}
    assert modes == {(snapshot / copied[-1]).stat().st_mode}


def test_a_lone_file_leaves_its_neighbours(quantize):
    save_file({"fc.weight": torch.randn(3, 32)}, "lone.safetensors")
    Path("diary.txt").write_text("private")
    quantize("lone.safetensors", "out")
    assert sorted(map(str, contents("out"))) == ["config.json", "model.safetensors"]
    assert tw.load_mx("out")["fc.weight"].shape == (3, 32)


def test_sources_that_cannot_be_quantised(quantize, refused):
    save_layers()
    assert "got 'mpl'" in refused("in", "out", "--keep", "mpl")
    assert "no linear layer" in refused("in", "out", "--keep", "mlp")
    quantize("in", "done")
    assert "quantised already" in refused("done", "out")
    Path("done/config.json").unlink()
    assert "quantised already" in refused("done", "out")
    save_layers({f"{UP}_scale": torch.ones(1)})
    assert f"{UP}_scale" in refused("in", "out")
    save_layers()
    Path("in/tokenizer.json").symlink_to("gone")
    assert "tokenizer.json: no such file" in refused("in", "out")
    Path("in/config.json").write_text('{\n"a": 1,\n}')
    assert "config.json: not readable JSON" in refused("in", "out")


def test_a_name_that_is_no_path_comes_from_the_hub(quantize, refused, monkeypatch):
    def download(name, allow_patterns, **_):
        if name != "model":
            raise OSError("404 Client Error")
        wanted = {file for pattern in allow_patterns for file in Path("in").glob(pattern)}
        unwanted = [file.name for file in Path("in").iterdir() if file not in wanted]
        return shutil.copytree("in", "cache", ignore=lambda *_: unwanted)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    save_layers()
    copied = ["LICENSE", "README.md", "merges.txt", "tokenizer.json"]
    for name in [*copied, "pytorch_model.bin", "consolidated.safetensors"]:
        Path("in", name).touch()
    assert "owner/other: no such file, and fetching it from the hub" in refused(
        "owner/other", "out"
    )
    for path in ("./owner/model", "owner/model.safetensors", "model.gguf"):
        assert refused(path, "out").endswith("no such file")
    report = quantize("model", "out")
    assert (report["input"], len(report["layers"]), report["copied"]) == ("model", 3, copied)
    assert not [*Path("cache").glob("*.bin"), *Path("cache").glob("consolidated*")]
