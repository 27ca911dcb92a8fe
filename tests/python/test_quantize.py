"""`tilewright quantize`: the checkpoints that it writes, and the inputs that it refuses."""

import json
import math
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import formulas
import tilewright as tw
from checkpoints import INDEX, as_hub_snapshot, same_bytes, save_sharded
from extras import needs
from processes import run_python

UP = "model.layers.0.mlp.up_proj.weight"
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def _in_small_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright._checkpoint.conversion.PIECE", 700)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def quantize(cli):
    def run(*arguments):
        status, out, err = cli("quantize", "--json", *arguments)
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def refused(cli):
    """Returns the message, having checked that no file changed."""

    def run(*arguments):
        before = contents(".")
        status, out, err = cli("quantize", *arguments)
        assert (status, out) == (2, "")
        assert contents(".") == before
        return err.splitlines()[-1]

    return run


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def stored(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def rounded(weight, rounding="even"):
    parts = formulas.mx_quantize(weight.float().numpy(), "e2m1", rounding)
    return torch.from_numpy(formulas.mx_dequantize(*parts, "e2m1", weight.shape[-1]))


def save_model(kind, folder="in", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder, max_shard_size="100kB")
    return model


def save_layers(extra=(), config=None, shards=3):
    tensors = {UP.replace("0", str(i)): torch.randn(40, 64) for i in range(3)} | dict(extra)
    save_sharded(tensors, Path("in"), shards)
    Path("in/config.json").write_text(json.dumps(config or {}))
    return tensors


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
    status, out, err = cli("quantize", "in", "out")
    assert (status, out.count("stored as [K, N]"), "will refuse it" in err) == (0, 8, True)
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
    assert first == {"name": UP, "shape": [45, 96], "transposed": False, "error": error}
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


def test_out_is_replaced_only_when_asked(quantize, refused):
    save_layers()
    Path("out").mkdir()
    quantize("in", "out")
    fresh = contents("out")
    Path("out/logs").mkdir()
    assert "--force" in refused("in", "out")
    Path("link").symlink_to("out")
    quantize("in", "link", "--force")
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
        ("nowhere", "out", "nowhere: no such file"),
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


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e300])
def test_a_bad_weight_in_the_last_shard_leaves_the_old_out(quantize, refused, value):
    save_layers()
    quantize("in", "out")
    name, weight = UP.replace("0", "2"), torch.ones(40, 64, dtype=torch.float64)
    weight[39, 5] = value
    save_layers({name: weight})
    for target in ("out", "other"):
        message = refused("in", target, "--force")
        assert f"00003.safetensors: '{name}' (F64 [40, 64]) holds NaN" in message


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


def test_memory_holds_one_shards_packed_weights(quantize, monkeypatch):
    monkeypatch.setattr("tilewright._checkpoint.conversion.PIECE", 2**14)
    weight = torch.randn(2048, 1024).bfloat16()
    tensors = {UP.replace("0", str(i)): weight.clone() for i in range(4)}
    save_layers(tensors | {"embed.weight": weight}, shards=4)
    tracemalloc.start()
    quantize("in", "out")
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
    for text in (r"[red]é\x1b[2J.weight ", r"kept \t(.embed.weight", r"wrote [i]\udce9"):
        assert text in out
    assert list(tw.load_mx(target)) == names[:1]


def test_the_manual_shows_what_it_prints(cli):
    random = np.random.default_rng(0)
    shapes = {"embed_tokens": (512, 256), "layers.0.mlp.up_proj": (1024, 256)}
    shapes["layers.0.mlp.down_proj"] = (256, 1024)
    tensors = {f"{n}.weight": torch.tensor(random.normal(size=s)) for n, s in shapes.items()}
    save_sharded({name: tensor.bfloat16() for name, tensor in tensors.items()}, Path("tiny"), 1)
    manual = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text("utf-8")
    printed = cli("quantize", "tiny", "tiny-mxfp4")[1]
    assert f"$ tilewright quantize tiny tiny-mxfp4\n{printed}```" in manual
