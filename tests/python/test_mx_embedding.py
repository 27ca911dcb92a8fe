"""MXEmbedding, by itself and tied to a head."""

import pytest
import torch
from torch import nn

import tilewright as tw
from layer_problems import mx_and_values
from random_mx import FORMATS, length_for
from tilewright.torch import MXEmbedding


def problem(format="e4m3", rows=9, **options):
    torch.manual_seed(0)
    weight, values = mx_and_values(format, rows, length_for(45, format), parts=rows)
    return MXEmbedding(weight, **options), values.float()


@pytest.mark.parametrize("format", FORMATS)
def test_a_look_up_gives_the_rows(format):
    layer, values = problem(format)
    for shape in [(), (0,), (5,), (2, 3, 4)]:
        ids = torch.randint(9, shape)
        assert torch.equal(layer(ids), values[ids])
    assert torch.equal(layer.bfloat16()(ids.int().mT), values[ids.mT].bfloat16())
    assert torch.equal(layer.weight[2], values[2].bfloat16())


def test_a_look_up_decodes_only_its_rows():
    layer, _ = problem(rows=1000)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        layer(torch.tensor([3, 999]))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 1000


@pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
def test_it_compiles(format):
    torch.compiler.reset()
    layer, values = problem(format)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    ids = torch.randint(9, (2, 5))
    assert torch.equal(compiled(ids), values[ids])
    torch.testing.assert_close(compiled.half()(ids), values[ids].half(), rtol=0, atol=0)


def test_bad_ids_and_arguments_are_refused():
    layer, _ = problem(padding_idx=-1)
    assert isinstance(layer, nn.Embedding)
    assert layer.padding_idx == 8
    for wrong in (-1, 9):
        with pytest.raises(IndexError):
            layer(torch.tensor([0, wrong]))
    with pytest.raises(RuntimeError, match="indices"):
        layer(torch.zeros(2))
    with pytest.raises(NotImplementedError, match="cannot be changed"):
        layer.weight.data[0] = 0
    with pytest.raises(ValueError, match=r"padding_idx must lie in \[-9, 9\), got 9"):
        problem(padding_idx=9)
    with pytest.raises(TypeError, match="dtype must be a float dtype"):
        problem(dtype=torch.int32)
    with pytest.raises(ValueError, match=r"must have shape \[N, K\]"):
        MXEmbedding(tw.mx_quantize(torch.ones(32), "e4m3"))
