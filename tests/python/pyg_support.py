"""PyTorch Geometric, and the comparison of an accelerated model with its stock twin."""

import copy
import importlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.bench.pyg import import_pyg
from tilewright.torch import accelerate

pyg = import_pyg()
gnn = pyg.nn
NODES, EDGES, WIDTH = 12, 40, 4


def admit_small_graphs(monkeypatch):
    """Tiny graphs take tilewright's routes, which are otherwise kept for those that gain."""
    for limit in ("LEAST_VALUES", "LEAST_WIDTH"):
        monkeypatch.setattr(f"tilewright.torch._accelerate.pyg.operands.{limit}", 0)


def features(*shape):
    return torch.randn(shape or (NODES, WIDTH), dtype=torch.float64)


def graph(sources=NODES, targets=NODES, edges=EDGES):
    """An edge and a self-loop are repeated, and the last node of each side is isolated."""
    edge_index = torch.stack([torch.randint(n - 1, (edges,)) for n in (sources, targets)])
    edge_index[:, :4] = torch.tensor([[0, 0, 2, 2], [1, 1, 2, 2]])
    return edge_index


def twins(model, dtype=torch.float64):
    """The stock model, and an accelerated copy."""
    ours = copy.deepcopy(model.to(dtype))
    assert accelerate(ours)
    return model, ours


def _leaf(tensor):
    is_float = tensor.is_floating_point() and tensor.layout == torch.strided
    return tensor.detach().requires_grad_() if is_float else tensor


def outcome(model, *args, input_gradients=True, **kwargs):
    """The model's results, and a random gradient of them to its parameters and inputs."""
    if input_gradients:
        args, kwargs = tree_map_only(torch.Tensor, _leaf, (args, kwargs))
    torch.manual_seed(1)  # Both twins drop the same values.
    results = model(*args, **kwargs)
    outputs = [t for t in tree_leaves(results) if t.requires_grad and t.layout == torch.strided]
    inputs = [*tree_leaves((args, kwargs)), *model.parameters()]
    inputs = [t for t in inputs if getattr(t, "requires_grad", False)]
    grads = [torch.randn(output.shape).to(output) for output in outputs]
    return results, torch.autograd.grad(outputs, inputs, grads, allow_unused=True)


def assert_same(pair, *args, tolerance=1e-9, **kwargs):
    want, got = (outcome(model, *args, **kwargs) for model in pair)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def spy(module, name):
    """Counts the calls that one of our modules for PyG makes of a function."""
    module = importlib.import_module(f"tilewright.torch._accelerate.pyg.{module}")
    return mock.patch.object(module, name, wraps=getattr(module, name))
