"""`tilewright quantize` writes OUT whole or not at all, and loses nothing that was there."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checkpoints import INDEX, as_hub_snapshot
from processes import run_python
from quantizing import UP, contents, save_layers
from quantizing import in_small_pieces as in_small_pieces
from quantizing import quantize as quantize
from quantizing import refused as refused


@pytest.mark.parametrize("options", ["", "--format nvfp4", "--format mxfp8", "--embeddings"])
def test_out_is_replaced_only_when_asked(quantize, refused, options):
    save_layers({"model.embed_tokens.weight": torch.randn(8, 64)})
    Path("out").mkdir()
    quantize("in", "out", *options.split())
    fresh = contents("out")
    Path("out/logs").mkdir()
    assert "--force" in refused("in", "out")
    Path("link").symlink_to("out")
    quantize("in", "link", "--force", *options.split())
    assert contents("out") == fresh
    assert sorted(path.name for path in Path().iterdir()) == ["in", "link", "out"]


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("in", "in", "never changed"),
        ("in", "in/new/out", "never changed"),
        ("in", "link", "never changed"),
        ("in", ".", "never changed"),
        (f"in/{INDEX}", "in", "never changed"),
        ("cache/snapshots/0123abc", "cache/blobs", "never changed"),
        ("in", "home", "even --force"),
        ("in", "notes", "must name a folder"),
        ("in", "out.safetensors", "must name a folder"),
        ("in", "notes/out", "was not written"),
        ("in/model-00001-of-00003.safetensors", "out", "one shard"),
        ("./nowhere", "out", "nowhere: no such file"),
    ],
)
def test_places_that_even_force_refuses(refused, source, target, cause):
    save_layers()
    as_hub_snapshot(Path("in"), Path("cache"))
    save_layers()
    Path("link").symlink_to("in")
    Path("home/photos").mkdir(parents=True)
    Path("notes").write_text("text")
    assert cause in refused(source, target, "--force")


MXFP4_CONFIG = '{"quantization_config": {"format": "mxfp4-pack-quantized"}}'


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.tex": ""},
        {".env": ""},
        {"thesis.tex": "", "figure.safetensors": "", "config.json": "{}"},
        {"thesis.tex": "", "model.safetensors": ""},
        {"thesis.tex": "", "model.safetensors": "", "config.json": "["},
        {"src/train.py": "", "config.json": MXFP4_CONFIG},
        {
            "src/train.py": "",
            "model.safetensors": "",
            "config.json": '{"a": "mxfp4-pack-quantized"}',
        },
    ],
)
def test_force_replaces_nothing_but_a_checkpoint(refused, files):
    save_layers()
    for name, text in files.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(text)
    for options in ([], ["--force"]):
        assert "even --force" in refused("in", "out", *options)


@pytest.mark.parametrize("mode", [0o700, 0o2775])
def test_out_keeps_its_mode(quantize, mode):
    save_layers()
    Path("out").mkdir()
    Path("out").chmod(mode)
    for options in ([], ["--force"]):
        quantize("in", "out", *options)
        assert Path("out").stat().st_mode & 0o7777 == mode


def test_old_files_that_cannot_be_deleted_are_named_and_stop_nothing(cli, quantize, monkeypatch):
    def unlink(path, real=os.unlink):
        """Refuses as the system would if the tests did not run as root."""
        if Path(path).name == "foreign" or not Path(path).parent.stat().st_mode & 0o200:
            raise PermissionError(path)
        real(path)

    save_layers()
    quantize("in", "out")
    fresh = contents("out")
    Path("out/logs").mkdir()
    for name in ("foreign", "logs/ours"):
        Path("out", name).touch()
    Path("out/logs").chmod(0o555)
    monkeypatch.setattr("os.unlink", unlink)
    for _ in range(2):
        status, _, err = cli("quantize", "in", "out", "--force")
        assert (status, contents("out")) == (0, fresh)
        assert f"could not be deleted; they are in {Path.cwd()}/.out.tilewright-partial" in err
        assert [file.name for file in Path().glob(".out*/*/*")] == ["foreign"]


def test_the_working_folder_is_not_replaced(refused, monkeypatch):
    save_layers()
    Path("out").mkdir()
    monkeypatch.chdir("out")
    assert "working folder" in refused("../in", ".")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e300])
def test_a_bad_weight_in_the_last_shard_leaves_the_old_out(quantize, refused, value, format):
    save_layers()
    quantize("in", "out")
    name, weight = UP.replace("0", "2"), torch.ones(40, 64, dtype=torch.float64)
    weight[39, 5] = value
    save_layers({name: weight})
    for target in ("out", "other"):
        message = refused("in", target, "--force", "--format", format)
        assert f"00003.safetensors: '{name}' (F64 [40, 64]) holds NaN" in message


def test_a_full_disk_leaves_nothing():
    save_layers({"embed.weight": torch.ones(99, 99)})
    code = "import resource, sys; from tilewright.cli import main\n"
    code += "resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))\n"
    result = run_python(code + "sys.exit(main(['quantize', 'in', 'out']))")
    assert (result.returncode, "out: was not written" in result.stderr) == (2, True)
    assert list(Path().iterdir()) == [Path("in")]


def paused_at(function, call, *arguments):
    """Runs the command until it is about to make that call, counted from 0."""
    code = f"""
import itertools, sys, {function.rpartition(".")[0]}
from tilewright.cli import main
def pause(*args, real={function}, calls=itertools.count()):
    if next(calls) == {call}:
        print("paused", flush=True)
        sys.stdin.read()
    return real(*args)
{function} = pause
sys.exit(main(sys.argv[1:]))"""
    command = [sys.executable, "-c", code, "quantize", *arguments]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"paused\n"
    return process


def test_killing_it_halfway_leaves_no_out_and_the_next_run_works(quantize, refused):
    save_layers()
    quantize("in", "want")
    with paused_at("safetensors.numpy.save_file", 1, "in", "out") as process:
        assert len(list(Path().glob(".out*/**/*.safetensors"))) == 1
        assert "another run" in refused("in", "out")
        process.kill()
    assert not Path("out").exists()
    quantize("in", "out")
    assert contents("out") == contents("want")
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out", "want"]


def test_ctrl_c_leaves_nothing(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    save_layers()
    monkeypatch.setattr("safetensors.numpy.save_file", interrupt)
    assert cli("quantize", "in", "out")[:2] == (130, "")
    assert list(Path().iterdir()) == [Path("in")]


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_an_out_that_appears_meanwhile_is_not_overwritten(options):
    save_layers()
    with paused_at("safetensors.numpy.save_file", 1, "in", "out", *options) as process:
        Path("out").mkdir()
        Path("out/mine").write_text("text")
    assert (process.returncode, contents("out")) == (2, {Path("mine"): b"text"})
