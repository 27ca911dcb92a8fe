"""Checkpoints that a release wrote still load, and give the logits that they gave then."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tilewright as tw
from checkpoints import assert_near
from extras import needs
from tilewright.torch import from_pretrained

RELEASE = Path(__file__).parent / "released/0.1.0"
# Each folder's quant_method, and how many MX tensors it holds.
FOLDERS = {
    "command-llama": ("compressed-tensors", 7),
    "command-gpt2": ("compressed-tensors", 4),
    "command-mixtral": ("compressed-tensors", 10),
    "saved-gpt2": ("compressed-tensors", 4),
    "saved-gpt_oss": ("mxfp4", 2),
    "saved-mixtral": ("tilewright", 6),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_load_mx_finds_every_packed_tensor(name):
    config = json.loads((RELEASE / name / "config.json").read_text())
    found = config["quantization_config"]["quant_method"], len(tw.load_mx(RELEASE / name))
    assert found == FOLDERS[name]


@pytest.mark.parametrize("name", FOLDERS)
def test_the_logits_are_those_of_the_release_also_after_another_save(name, tmp_path):
    needs("transformers")
    recorded = load_file(RELEASE / "logits.safetensors")
    model = from_pretrained(RELEASE / name, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    for loaded in (model, from_pretrained(tmp_path)):
        assert_near(loaded(recorded["tokens"]).logits.detach(), recorded[name], 1e-5)
