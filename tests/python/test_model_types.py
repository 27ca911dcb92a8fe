"""What we write is read rightly by us, and rightly or not at all by transformers, for model types
that each store their weights in an awkward way. tools/model_sweep.py tries all other types."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import formulas
import tilewright.cli
from round_trip import MIXED, REFUSED, RIGHT, WRONG, round_trip, rounded_both_ways

WRITERS = ("command", "resave", "quantize_")

# The type, what stays dense, and what transformers does by default and with dequantize=True.
CASES = [
    ("llama", None, RIGHT, RIGHT),
    ("gpt2", None, REFUSED, REFUSED),  # Its layers are Conv1D, which is [K, N].
    ("mixtral", None, RIGHT, RIGHT),  # Its experts are stored one by one, and fused on loading.
    ("mixtral", "experts", REFUSED, REFUSED),
    ("granitemoe", None, REFUSED, REFUSED),  # Its experts are stored fused.
    ("gpt_oss", None, RIGHT, RIGHT),  # Its fused experts are transposed, and have biases.
    ("llama4_text", None, RIGHT, RIGHT),  # transformers splits its experts if it is quantised.
    ("deepseek_v4", None, RIGHT, RIGHT),  # Its layers are renamed, and one is grouped.
    ("nemotron_h", None, REFUSED, REFUSED),  # Its experts have no gate.
    ("rwkv", None, REFUSED, RIGHT),  # It rescales some weights in place.
    ("vit", "query", RIGHT, RIGHT),  # The kept layer is renamed on loading.
    ("mask2former", None, REFUSED, RIGHT),  # It calls some layers through a plain list.
    ("t5", None, REFUSED, RIGHT),  # Its initialiser reads the weights that packing removes.
    ("llava", "layer", RIGHT, RIGHT),  # Its towers are renamed on loading.
]


def verdicts(writers, by_default, dequantized):
    readers = {"": RIGHT, "/tilewright": RIGHT}
    readers |= {"/transformers": by_default, "/dequantize": dequantized}
    return {writer + reader: verdict for writer in writers for reader, verdict in readers.items()}


@pytest.mark.parametrize(("model_type", "keep", "by_default", "dequantized"), CASES)
def test_a_model_survives_every_round_trip(tmp_path, model_type, keep, by_default, dequantized):
    result = round_trip(model_type, tmp_path, keep)
    assert not result.skipped
    assert not {name: step.message for name, step in result.faults.items()}
    expected = verdicts(WRITERS, by_default, dequantized)
    if model_type == "gpt_oss":  # quantize_ packs its attention too, which no standard layout can.
        expected |= {"quantize_/transformers": REFUSED, "quantize_/dequantize": REFUSED}
    assert {name: step.verdict for name, step in result.steps.items()} == expected
    assert result.steps["command/tilewright"].packed
    assert result.same_layers == (model_type != "gpt_oss")


# The type, its format, whether embeddings are packed, and what transformers does, as above.
OTHER_FORMATS = [
    ("llama", "nvfp4", False, RIGHT, RIGHT),
    ("llama", "mxfp8", True, RIGHT, RIGHT),
    ("gemma2", "nvfp4", True, REFUSED, REFUSED),  # Its embedding is a subclass, and is tied.
    ("t5", "mxfp8", True, REFUSED, REFUSED),  # Four modules share its embedding.
    ("mixtral", "nvfp4", False, REFUSED, REFUSED),  # transformers would drop the tensor scales.
    ("llava", MIXED, True, RIGHT, REFUSED),  # Targets must tell its renamed towers apart.
]


@pytest.mark.parametrize(
    ("kind", "format", "embeddings", "by_default", "dequantized"), OTHER_FORMATS
)
def test_other_formats_survive_too(tmp_path, kind, format, embeddings, by_default, dequantized):
    result = round_trip(kind, tmp_path, format=format, embeddings=embeddings)
    assert not {name: step.message for name, step in result.faults.items()}
    expected = verdicts(WRITERS[:2] if format == MIXED else WRITERS, by_default, dequantized)
    assert {name: step.verdict for name, step in result.steps.items()} == expected
    packed = result.steps["command/tilewright"].packed
    assert any("embed_tokens" in name for name in packed) == embeddings
    assert result.same_layers or format == MIXED


@pytest.mark.parametrize("rounding", ["floor", "even"])
def test_the_reference_weights_are_exact_in_mxfp4_along_both_axes(rounding):
    weight = torch.randn(3, 96, 160, generator=torch.Generator().manual_seed(0))
    rounded = rounded_both_ways(weight)
    assert (rounded - weight).norm() < 0.2 * weight.norm()
    for matrix in (rounded.numpy(), rounded.mT.numpy()):
        data, scale = formulas.mx_quantize(matrix, "e2m1", rounding)
        assert len(np.unique(scale)) > 1
        assert np.array_equal(formulas.mx_dequantize(data, scale, "e2m1", matrix.shape[-1]), matrix)


def test_one_wrong_scale_is_found_by_every_reader(tmp_path, monkeypatch):
    command = tilewright.cli.main

    def spoiling_command(arguments):
        status = command(arguments)
        file = tmp_path / "command" / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        tensors["model.layers.1.self_attn.k_proj.weight_scale"][5, 1] += 1
        save_file(tensors, file, {"format": "pt"})
        return status

    monkeypatch.setattr(tilewright.cli, "main", spoiling_command)
    faults = round_trip("llama", tmp_path).faults
    readers = ("command/tilewright", "command/transformers", "command/dequantize")
    assert {name: step.verdict for name, step in faults.items()} == dict.fromkeys(readers, WRONG)
