"""`Graph` and `aggregate`, against messages that PyTorch stores and then scatters."""

import copy
import pickle

import numpy as np
import pytest
import torch

import tilewright as tw
from backends import FLOATS, assert_close, finish, normal
from torch_checks import Recorder, assert_identical

REDUCTIONS = ["sum", "mean", "min", "max"]


def by_messages(x, source, target, num_targets, reduce, weight=None):
    """What PyTorch Geometric computes without torch_scatter."""
    messages = x[source]
    if weight is not None:
        messages = messages * weight.reshape(weight.shape + (1,) * (x.ndim - weight.ndim))
    index = target.reshape(-1, *[1] * (x.ndim - 1)).expand_as(messages)
    kind = {"min": "amin", "max": "amax"}.get(reduce, reduce)
    zeros = messages.new_zeros(num_targets, *x.shape[1:])
    return zeros.scatter_reduce(0, index, messages, kind, include_self=False)


def random_edges(on, sources=9, targets=7, edges=60):
    """The last source and the last target have no edges. The two indices are strided."""
    generator = torch.Generator().manual_seed(edges)
    ends = [torch.randint(n - 1, (edges,), generator=generator) for n in (sources, targets)]
    return torch.stack(ends, 1).to(on.name).unbind(1)


def leaf(on, *shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(on.name, dtype).requires_grad_()


def with_gradients(result, *leaves):
    grad = torch.linspace(-1, 2, result.numel()).reshape(result.shape).to(result)
    return result, *torch.autograd.grad(result, leaves, grad)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    ("row", "heads"),
    [((), None), ((70,), None), ((), ()), ((3, 5), ()), ((3, 2, 9), (3,)), ((19,), (19,))],
)
def test_results_and_gradients_are_those_of_stored_messages(on, reduce, row, heads):
    source, target = random_edges(on)
    x = leaf(on, 9, *row)
    weight = None if heads is None else leaf(on, 60, *heads)
    leaves = [x] if weight is None else [x, weight]
    got = tw.aggregate(x, tw.Graph(source, target, 9, 7), reduce=reduce, weight=weight)
    want = by_messages(x, source, target, 7, reduce, weight)
    torch.testing.assert_close(with_gradients(got, *leaves), with_gradients(want, *leaves))


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_ties_zeros_and_nan_have_pytorchs_gradient(on, reduce, dtype):
    source, target = random_edges(on, edges=25)
    x = leaf(on, 9, 40, dtype=dtype).detach().mul(2).round().relu()
    x[0, 0] = torch.nan
    x.requires_grad_()
    # Some products of these weights tie only once they are rounded.
    steps = torch.arange(25, device=on.name) % 3
    weight = (1.5 + steps * torch.finfo(dtype).eps).to(dtype).requires_grad_()
    got = tw.aggregate(x, tw.Graph(source, target, 9, 7), reduce=reduce, weight=weight)
    want = by_messages(x, source, target, 7, reduce, weight)
    assert (want[:-1] == 0).any()
    assert want.isnan().any()
    tolerance = 16 * torch.finfo(dtype).eps  # PyTorch rounds each term.
    torch.testing.assert_close(
        with_gradients(got, x), with_gradients(want, x), rtol=0, atol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_hub_is_accurate_on_any_threads(backend, dtype):
    random, edges = np.random.default_rng(0), 100_000
    source, target = random.integers(50, size=edges, dtype=np.int32), np.full(edges, 2)
    target[::1000] = 0
    x = (normal(random, (50, 20), np.float32) + 3).astype(dtype)
    graph = tw.Graph(backend.put(source), backend.put(target), 50, 4)
    got = backend.on_any_threads(lambda: tw.aggregate(backend.put(x), graph, reduce="mean"))
    want = np.zeros((4, 20))
    for node in (0, 2):
        want[node] = x.astype(np.float64)[source[target == node]].mean(0)
    assert_close(got, want, abs(want), dtype)


@pytest.mark.parametrize("edges", [60, 9000])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_float64_does_not_overflow_on_the_way(on, reduce, edges):
    graph, unit = tw.Graph(*random_edges(on, edges=edges), 9, 7), 2.0**1021
    x, weight = leaf(on, 9, 2, 5), leaf(on, edges, 2).detach().clamp(-1, 1) / 2 + 1
    x.data[0, 0, :2] = torch.tensor([torch.inf, torch.nan])
    grad = leaf(on, 7, 2, 5).detach()

    def scaled(by):
        result = tw.aggregate(x * by, graph, reduce=reduce, weight=weight)
        return result, torch.autograd.grad(result, x, grad * (unit / by))[0]

    # The second call's sums are small, and so are the gradients that the first call sums.
    (large, small_gradient), (small, large_gradient) = scaled(unit), scaled(1.0)
    torch.testing.assert_close(
        (large, large_gradient), (small * unit, small_gradient), equal_nan=True
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("sources", "targets"), [(3, 2), (0, 2), (3, 0)])
def test_a_graph_may_have_no_edges(on, reduce, sources, targets):
    none = torch.zeros(0, dtype=torch.int64, device=on.name)
    x, weight = leaf(on, sources, 4), leaf(on, 0)
    got = tw.aggregate(x, tw.Graph(none, none, sources, targets), reduce=reduce, weight=weight)
    zeros = x.new_zeros(targets, 4), torch.zeros_like(x), torch.zeros_like(weight)
    assert_identical(with_gradients(got, x, weight), zeros)


def test_bad_arguments_are_named(kind):
    index, x = kind.put([0, 1, 2]), kind.put(np.ones((3, 2)), np.float32)
    with pytest.raises(IndexError, match=r"Graph: target\[2\] must be in \[0, 2\), got 2"):
        finish(lambda: tw.Graph(index, index, 3, 2))
    with pytest.raises(IndexError, match=r"Graph: source\[0\] must be in \[0, 3\), got -1"):
        finish(lambda: tw.Graph(index - 1, index, 3, 3))
    with pytest.raises(ValueError, match=r"Graph: target must have shape \[3\]"):
        tw.Graph(index, index[:2], 3, 3)
    with pytest.raises(ValueError, match="Graph: num_targets must be in"):
        tw.Graph(index, index, 3, -1)
    graph = tw.Graph(index, index, 3, 3)
    with pytest.raises(TypeError, match=r"graph must be a tilewright\.Graph, got"):
        tw.aggregate(x, index)
    with pytest.raises(ValueError, match=r"x must have shape \[3, \.\.\.\] for a graph of 3 so"):
        tw.aggregate(x[:2], graph)
    with pytest.raises(ValueError, match=r"weight must have shape \[3\] or \[3, 2\] for 3 edges"):
        tw.aggregate(x, graph, weight=x[:, :1])
    with pytest.raises(TypeError, match="weight must"):
        tw.aggregate(x, graph, weight=kind.put(np.ones(3), np.float16))
    with pytest.raises(ValueError, match="reduce must be one of 'sum', 'mean', 'min', 'max'"):
        tw.aggregate(x, graph, reduce="mul")


def test_a_graph_is_a_copy_that_can_be_stored_and_moved(kind):
    source, target = kind.put([2, 0, 2, 1]), kind.put([1, 1, 0, 1], np.int32)
    x, weight = (kind.put(values, np.float32) for values in ([1, 10, 100], [1, 2, 3, 4]))
    graph = tw.Graph(source, target, 3, 2)
    source[:] = 0
    assert repr(graph) == "Graph(num_sources=3, num_targets=2, num_edges=4)"
    for same in (graph, pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        assert kind.list(tw.aggregate(x, same, weight=weight)) == [300, 142]
    assert tw.aggregate(torch.tensor([1.0, 10, 100]), graph.to("cpu")).tolist() == [100, 111]


def test_a_graph_made_in_inference_mode_can_train(on):
    source, target = random_edges(on)
    x = leaf(on, 9, 3)
    with torch.inference_mode():
        graph = tw.Graph(source, target, 9, 7)
        want = tw.aggregate(x, graph)
    assert_identical(with_gradients(tw.aggregate(x, graph), x)[0], want)


def test_autocast_takes_the_wider_dtype(on):
    graph = tw.Graph(*random_edges(on), 9, 7)
    x, weight = leaf(on, 9, 3, dtype=torch.bfloat16), leaf(on, 60, dtype=torch.float32)
    want = tw.aggregate(x.float(), graph, weight=weight)
    with torch.autocast(x.device.type, torch.bfloat16):
        got = tw.aggregate(x, graph, weight=weight)
        assert_identical(tw.aggregate(x.detach(), graph, weight=weight.detach()), want)
    assert_identical(with_gradients(got, x, weight), with_gradients(want, x, weight))


def test_second_derivatives_are_right_or_refused(on):
    graph = tw.Graph(*random_edges(on, 4, 3, 6), 4, 3)
    x, weight = leaf(on, 4, 2, 2), leaf(on, 6, 2)
    assert torch.autograd.gradgradcheck(
        lambda x, weight: tw.aggregate(x, graph, reduce="mean", weight=weight), (x, weight)
    )
    assert torch.autograd.gradgradcheck(lambda x: tw.aggregate(x, graph), x)
    largest = tw.aggregate(x, graph, reduce="max")
    (first,) = torch.autograd.grad(largest.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no derivative"):
        first.sum().backward()


class Layer(torch.nn.Module):
    def forward(self, x, weight, given, source, target):
        made = tw.Graph(source, target, given.num_sources, given.num_targets)
        held = tw.aggregate(x, self.graph, reduce="max", weight=weight)
        return held + tw.aggregate(x, given, reduce="mean") * tw.aggregate(x, made, weight=weight)


def test_one_compiled_function_serves_every_graph(on):
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    # The second size tells the compiler which lengths vary.
    for step, (sources, targets, edges) in enumerate([(9, 7, 60), (12, 5, 31), (6, 11, 44)]):
        ends = random_edges(on, sources, targets, edges)
        layer.graph, given = (tw.Graph(*ends, sources, targets) for _ in range(2))
        leaves = leaf(on, sources, 3), leaf(on, edges)
        with torch._dynamo.config.patch(error_on_recompile=step == 2):
            got = compiled(*leaves, given, *ends)
        want = layer(*leaves, given, *ends)
        torch.testing.assert_close(with_gradients(got, *leaves), with_gradients(want, *leaves))


def test_the_fake_results_are_like_the_real_ones(on):
    source, target = random_edges(on)
    graph, x, weight = tw.Graph(source, target, 9, 7), leaf(on, 9, 2, 3), leaf(on, 60, 2)
    with Recorder() as recorder:
        with_gradients(tw.aggregate(x, graph, reduce="max", weight=weight), x, weight)
        with_gradients(tw.aggregate(x, graph), x)
    assert len(recorder.calls) == 4
    sorting = torch.ops.tilewright.sort_graph.default, (source, target, 9, 7)
    for op, args in [*recorder.calls, sorting]:
        fresh = [a.detach() if torch.is_tensor(a) else a for a in args]
        torch.library.opcheck(op, fresh, test_utils=("test_schema", "test_faketensor"))
