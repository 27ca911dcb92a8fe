"""The fixtures and the small checkpoints that the tests of `tilewright quantize` share."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import formulas
from checkpoints import save_sharded

UP = "model.layers.0.mlp.up_proj.weight"
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def in_small_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright._checkpoint.pieces.PIECE", 700)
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
