"""After `accelerate`, PyTorch Geometric's models give the stock results, however they are used."""

import copy
import pickle
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from pyg_support import (
    EDGES,
    NODES,
    WIDTH,
    admit_small_graphs,
    assert_same,
    features,
    gnn,
    graph,
    outcome,
    pyg,
    spy,
    twins,
)
from tilewright.torch import accelerate
from tilewright.torch._accelerate.pyg import layers, memory

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|invariant):UserWarning")

PNA = {
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification"],
    "deg": torch.tensor([1, 2, 3]),
}
LAYERS = {
    "SAGE": lambda **options: gnn.SAGEConv(WIDTH, WIDTH, **options),
    "GCN": lambda **options: gnn.GCNConv(WIDTH, WIDTH, **options),
    "GIN": lambda **options: gnn.GINConv(nn.Linear(WIDTH, WIDTH), train_eps=True, **options),
    "GraphConv": lambda **options: gnn.GraphConv(WIDTH, WIDTH, **options),
    "GAT": lambda **options: gnn.GATConv(WIDTH, WIDTH // 2, heads=2, **options),
    "GATv2": lambda **options: gnn.GATv2Conv(WIDTH, WIDTH // 2, heads=2, **options),
    "PNA": lambda **options: gnn.PNAConv(WIDTH, WIDTH, **PNA, towers=2, **options),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


class Stack(nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        self.first, self.second = LAYERS[name](**options), LAYERS[name](**options)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


class Messages(TorchFunctionMode):
    """Notices a tensor with a row of features for each of hundreds of edges."""

    exist = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim > 1 and len(result) > 400:
            self.exist |= result.shape[1:].numel() == WIDTH
        return result


def makes_messages(model):
    with Messages() as messages:
        model(features().requires_grad_(), graph(edges=500))
    return messages.exist


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    admit_small_graphs(monkeypatch)
    torch.manual_seed(0)
    memory._owned.clear()  # An earlier test's model may have seen the same random graph.


# ---- What is switched


@each_layer
def test_names_and_parameters(name):
    model = Stack(name)
    state, text, random = model.state_dict(keep_vars=True), repr(model), torch.get_rng_state()
    assert accelerate(model) == ["first", "second"]
    assert accelerate(model) == []
    after = model.state_dict(keep_vars=True)
    assert [(key, id(value)) for key, value in after.items()] == [
        (key, id(value)) for key, value in state.items()
    ]
    assert repr(model) == text
    assert torch.equal(torch.get_rng_state(), random)


def test_layers_that_cannot_gain_are_left():
    lstm = gnn.SAGEConv(WIDTH, WIDTH, aggr="lstm")
    assert accelerate(nn.ModuleList([lstm, LAYERS["GIN"]()])) == ["1"]
    with pytest.raises(ValueError, match="no layers of PyTorch Geometric that tilewright can"):
        accelerate(lstm)


@pytest.mark.parametrize("name", ["SAGE", "GCN", "GIN", "GraphConv", "GAT"])
def test_the_messages_never_exist(name):
    assert list(map(makes_messages, twins(Stack(name)))) == [True, False]


@each_layer
@pytest.mark.parametrize(("edges", "is_sorted"), [(EDGES, False), (140_000, True)])
def test_only_large_graphs_are_sorted(name, edges, is_sorted, monkeypatch):
    monkeypatch.undo()
    pair = twins(LAYERS[name]())
    with spy("reductions", "Graph") as graphs, spy("memory", "_Entry") as entries:
        assert_same(pair, features(500, WIDTH), graph(500, 500, edges))
    assert graphs.called == entries.called == is_sorted


def test_a_later_pyg_that_computes_something_else(monkeypatch):
    monkeypatch.undo()  # The layers are compared under the real limits on size.
    forward = gnn.GCNConv.forward
    monkeypatch.setattr(gnn.GCNConv, "forward", lambda *arguments: 2 * forward(*arguments))
    monkeypatch.setattr(layers, "_agrees_with_original", layers._agrees_with_original.__wrapped__)
    pair = twins(LAYERS["GCN"]())
    admit_small_graphs(monkeypatch)
    assert_same(pair, features(), graph())
    assert not makes_messages(pair[1])


# ---- Graphs that stay, and graphs that change


@each_layer
def test_a_fixed_graph_is_sorted_once(name, on):
    pair = twins(Stack(name).to(on.name))
    edges = graph().to(on.name)
    with spy("reductions", "Graph") as graphs, spy("memory", "_Entry") as entries:
        for _ in range(3):
            assert_same(pair, features().to(on.name), edges)
    assert graphs.call_count == 1
    assert entries.call_count == (2 if name in ("GAT", "GATv2", "PNA") else 1)  # And one plan.


@each_layer
def test_a_graph_that_changes(name):
    pair, x, edges = twins(Stack(name)), features(), graph()
    changes = [
        lambda: None,
        lambda: edges.copy_(pyg.utils.sort_edge_index(edges)),
        lambda: edges[1, -1:].add_(1),
        lambda: edges.numpy().__setitem__((0, -1), NODES - 1),
        lambda: edges.data.copy_(graph()),
    ]
    for change in changes:
        change()
        assert_same(pair, x, edges)
    assert_same(pair, features(NODES + 3, WIDTH), edges)
    assert_same(pair, x, edges)
    if name != "PNA":  # The stock layers get int64: PyTorch 2.11's gradient is wrong for int32.
        torch.testing.assert_close(
            outcome(pair[1], x, edges.int()), outcome(pair[0], x, edges), rtol=1e-9, atol=1e-9
        )
    assert_same(pair, x, edges[:, ::2])
    assert_same(pair, x, edges[:, :0])
    for batch in range(3):
        assert_same(pair, features(5 + batch, WIDTH), graph(5 + batch, 5 + batch))


def test_the_softmax_in_pytorch_has_the_right_gradient_for_int32_edges():
    """PyTorch 2.11's `scatter_add_` does not."""
    logits, index = torch.randn(EDGES, 4, dtype=torch.float64, requires_grad=True), graph()[1].int()
    assert torch.autograd.gradcheck(lambda x: layers._softmax_in_pytorch(x, index, NODES), logits)


@each_layer
def test_inference_mode_and_then_training(name):
    (stock, ours), x = twins(Stack(name)), features()
    with torch.inference_mode():
        edges = graph()
        for _ in range(2):
            torch.testing.assert_close(ours(x, edges.copy_(graph())), stock(x, edges))
    assert_same((stock, ours), x, edges.clone())


def test_gcn_normalises_again_when_it_must():
    pair, x, edges, weight = twins(LAYERS["GCN"]()), features(), graph(), features(EDGES).abs()
    with spy("reductions", "Graph") as graphs, spy("layers", "gcn_norm") as norms:
        for factor in (1, 1, 3):
            weight.numpy()[-1] *= factor
            assert_same(pair, x, edges, weight, input_gradients=False)
        assert_same(pair, x, edges, weight)
    assert (graphs.call_count, norms.call_count) == (1, 2)
    for setting in ("improved", "add_self_loops", "normalize", "normalize", "cached"):
        for layer in pair:
            setattr(layer, setting, not getattr(layer, setting))
        assert_same(pair, x, edges)
        assert_same(pair, x, edges, weight, input_gradients=False)
    assert_same(pair, x, graph())  # With `cached`, PyG ignores a new graph.


@pytest.mark.parametrize("name", ["SAGE", "GCN", "GAT", "PNA"])
def test_graphs_that_take_turns_are_kept_and_dead_ones_are_not(name):
    _, model = twins(Stack(name))
    x, live = features(), [graph() for _ in range(3)]
    sorts = 2 if name in ("GAT", "PNA") else 1
    if name != "GAT":  # Its graph with self-loops dies after each call, like a mini-batch.
        with spy("memory", "_Entry") as entries:
            for edges in live * 3:
                model(x, edges)
        assert entries.call_count == 3 * sorts
        del entries, edges
    live = [graph() for _ in range(20)]
    for edges in live:
        model(x, edges)
    assert len(memory._outlines) <= memory.MOST_ENTRIES * sorts
    del live, edges
    for _ in range(3):
        model(x, graph())
    assert 0 < len(memory._outlines) <= 2 * sorts
    layer = weakref.ref(model.first)
    del model
    assert layer() is None
    assert not memory._outlines


def test_threads_share_a_model():
    (stock, ours), x, graphs = twins(Stack("GCN")), features(), [graph() for _ in range(12)] * 4
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda edges: ours(x, edges), graphs))
    torch.testing.assert_close(got, [stock(x, edges) for edges in graphs])


# ---- Ways to call a layer


@each_layer
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_flows_and_kinds_of_graph(name, flow):
    pair = twins(Stack(name, flow=flow), torch.float32)  # PyG's product with an EdgeIndex needs it.
    x, edges = features().float(), pyg.utils.coalesce(graph())
    wrapped = pyg.EdgeIndex(edges, sparse_size=(NODES, NODES))
    kinds = [edges, wrapped, wrapped.sort_by("col")[0], wrapped.sort_by("row")[0]]
    if flow == "source_to_target":
        kinds.append(pyg.utils.to_torch_csr_tensor(edges, size=NODES))
    for kind in kinds:
        assert_same(pair, x, kind, tolerance=1e-4)


@pytest.mark.parametrize("name", ["SAGE", "GIN", "GraphConv", "GAT"])
def test_two_sets_of_nodes(name):
    pair, x, edges = twins(LAYERS[name]()), (features(), features(7, WIDTH)), graph(NODES, 7)
    assert_same(pair, x, edges)
    assert_same(pair, x, edges, size=(NODES, 7))
    assert_same(pair, (x[0], None), edges, size=(NODES, 7))
    assert_same(pair, (x[0], None), edges)
    assert_same(pair, (x[0], None), pyg.EdgeIndex(edges, sparse_size=(NODES, NODES)))
    with pytest.raises(ValueError, match="but expected size 8"):
        pair[1](x, edges, size=(NODES, 8))
    with pytest.raises(IndexError):
        pair[1](x, edges + NODES)
    backwards = twins(LAYERS[name](flow="target_to_source"))
    assert_same(backwards, (features(), features()), graph())


@pytest.mark.parametrize("aggr", ["sum", "mean", "min", "max", ["mean", "max", "std"], "softmax"])
def test_reductions_with_ties_and_weights(aggr):
    x = torch.randint(-1, 2, (NODES, WIDTH)).double()  # PyG shares a tie at 0 in a way of its own.
    assert_same(twins(LAYERS["SAGE"](aggr=aggr)), x, graph())
    if isinstance(aggr, str):
        pair, weight = twins(LAYERS["GraphConv"](aggr=aggr)), torch.randint(3, (EDGES,)).double()
        assert_same(pair, x, graph(), weight)
        assert_same(pair, x, graph(), weight[:, None])
        assert_same(pair, x, graph(), weight[:1])


@pytest.mark.parametrize("name", ["SAGE", "GCN", "GIN", "GraphConv"])
def test_batches_of_features_on_one_graph(name):
    x, weight = features(3, NODES, WIDTH), features(EDGES).abs()
    assert_same(twins(Stack(name)), x, graph())
    assert_same(twins(Stack(name, aggr="max")), x, graph())
    if name in ("GCN", "GraphConv"):
        assert_same(twins(LAYERS[name]()), x, graph(), weight)
    else:
        assert_same(twins(Stack(name, node_dim=0)), x.transpose(0, 1), graph())


def test_decomposed_layers():
    assert_same(twins(Stack("GCN", decomposed_layers=2)), features(), graph())
    pair = twins(LAYERS["GCN"](decomposed_layers=2))
    assert_same(pair, features(), graph(), features(EDGES).abs())


@pytest.mark.parametrize("name", ["GAT", "GATv2"])
def test_attention_weights(name):
    pair = twins(LAYERS[name](edge_dim=3, dropout=0.3, residual=True, concat=False))
    assert_same(pair, features(), graph(), features(EDGES, 3), return_attention_weights=True)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler reads it at a graph break.
@pytest.mark.parametrize("route", ["sorted", "small", "compiled"])
def test_a_node_whose_edges_are_all_masked_gets_zeros(route, monkeypatch):
    if route == "small":
        monkeypatch.undo()
    layer = LAYERS["GAT"](add_self_loops=False, edge_dim=1)
    for parameter in (layer.lin_edge.weight, layer.att_edge):  # An attribute adds to its logits.
        nn.init.ones_(parameter).requires_grad_(False)
    (stock, ours), x, edges = twins(layer), features(), graph()
    if route == "compiled":
        torch.compiler.reset()
        ours.compile(backend="eager")
    is_masked = (edges[1] == 1) | (torch.arange(EDGES) % 5 == 0)
    attributes = features(EDGES).masked_fill(is_masked, -torch.inf)
    got = outcome(ours, x, edges, attributes, input_gradients=False)
    want = outcome(stock, x, edges[:, ~is_masked], attributes[~is_masked], input_gradients=False)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "softmax", ["min", "std"], "transformer"])
def test_infinities_and_nan_spread_as_in_pyg(aggr, is_sorted):
    layer = gnn.TransformerConv(WIDTH, WIDTH) if aggr == "transformer" else gnn.SimpleConv(aggr)
    x, edges = features(), pyg.EdgeIndex(graph(), sparse_size=(NODES, NODES))
    x[0], x[3, 0], x[4, 1] = -torch.inf, torch.inf, torch.nan
    edges = edges.sort_by("col")[0] if is_sorted else edges.as_tensor()
    want, got = (outcome(model, x, edges) for model in twins(layer))
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize(("aggr", "is_weighted"), [("sum", False), ("sum", True), ("max", False)])
def test_a_residual_in_place(aggr, is_weighted):
    def residual(layer):
        hidden = 2 * x
        hidden += layer(hidden, edges, *weight)
        return torch.autograd.grad(hidden.sin().sum(), [x, *weight])

    x, edges = features().requires_grad_(), graph()
    weight = [features(EDGES).requires_grad_()] if is_weighted else []
    torch.testing.assert_close(*map(residual, twins(gnn.SimpleConv(aggr))))


@each_layer
def test_float32_and_autocast(name):
    pair, x, edges = twins(LAYERS[name](), torch.float32), features().float(), graph()
    assert_same(pair, x, edges, tolerance=1e-4)
    with torch.autocast("cpu"):
        want, got = (layer(x, edges) for layer in pair)
        assert_same(pair, x, edges, tolerance=0.1)
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.03)


# ---- Other tools that look into a model


@each_layer
def test_copies_and_pickles(name):
    (stock, ours), x, edges = twins(Stack(name)), features(), graph()
    size = len(pickle.dumps(ours))
    ours(x, edges)
    assert len(pickle.dumps(ours)) == size
    for duplicate in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert accelerate(duplicate) == []
        assert makes_messages(duplicate) == makes_messages(ours)
        assert_same((stock, duplicate), x, edges)


@each_layer
def test_explaining(name):
    (stock, ours), x, edges = twins(Stack(name)), features(), graph()
    pair = stock, copy.deepcopy(ours)
    for model in pair:
        mask = nn.Parameter(torch.linspace(-2, 2, EDGES).double())
        pyg.explain.algorithm.utils.set_masks(model, mask, edges)
    assert_same(pair, x, edges)
    for model in pair:
        pyg.explain.algorithm.utils.clear_masks(model)
    assert_same(pair, x, edges)
    assert makes_messages(pair[1]) == makes_messages(ours)


def _doubled(module, inputs, output):
    return 2 * output


def _reversed_edges(layer, inputs):
    return inputs[0].flip(0), *inputs[1:]


CHANGES = {
    "a hook on forward": lambda layer: layer.register_forward_hook(_doubled),
    "a hook before propagate": lambda layer: layer.register_propagate_forward_pre_hook(
        _reversed_edges
    ),
    "a hook on propagate": lambda layer: layer.register_propagate_forward_hook(
        lambda layer, inputs, out: out * inputs[0].sum()
    ),
    "a hook on message": lambda layer: layer.register_message_forward_hook(_doubled),
    "a hook on aggregate": lambda layer: layer.register_aggregate_forward_hook(_doubled),
    "a hook on the aggregation": lambda layer: layer.aggr_module.register_forward_hook(_doubled),
    "another aggregation": lambda layer: setattr(layer, "aggr_module", gnn.StdAggregation()),
    "another message": lambda layer: setattr(layer, "message", lambda x_j, **_: x_j.sin()),
    "another update": lambda layer: setattr(layer, "update", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["SAGE", "GCN", "GAT"])
def test_changes_before_and_after(name, change):
    stock, after = twins(LAYERS[name]())
    before = copy.deepcopy(stock)
    for layer in (stock, before, after):
        CHANGES[change](layer)
    accelerate(before)
    assert_same((stock, before), features(), graph())
    assert_same((stock, after), features(), graph())


class Squared(gnn.GCNConv):
    def message(self, x_j, edge_weight):
        return edge_weight.view(-1, 1) * x_j * x_j


class HandWritten(gnn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, h=x, norm=x[edge_index[0], 0])

    def message(self, h_j, norm):
        """It is recognised in spite of its names, and of this text."""
        return norm.view(-1, 1) * h_j


class FromTargets(gnn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i):
        return x_i


@pytest.mark.parametrize(
    ("make", "has_messages"),
    [(lambda: Squared(WIDTH, WIDTH), True), (HandWritten, False), (FromTargets, True)],
)
def test_users_own_layers(make, has_messages):
    pair = twins(make())
    assert_same(pair, features(), graph())
    assert makes_messages(pair[1]) == has_messages


def test_the_class_of_a_switched_layer_makes_stock_ones():
    _, ours = twins(LAYERS["GCN"]())
    assert type(type(ours)(2, 3)) is gnn.GCNConv


@pytest.mark.parametrize("name", ["SAGE", "GAT"])
def test_heterogeneous_models(name):
    options = {"add_self_loops": False} if name == "GAT" else {}
    x = {"a": features(), "b": features(7, WIDTH)}
    edges = {("a", "to", "b"): graph(NODES, 7), ("b", "to", "a"): graph(7, NODES)}
    edges["a", "to", "a"] = graph()
    conv = gnn.HeteroConv({kind: LAYERS[name](**options) for kind in edges})
    assert_same(twins(conv), x, edges)
    converted = []
    for model in twins(Stack(name, **options)):
        torch.manual_seed(2)
        converted.append(gnn.to_hetero(model, (list(x), list(edges))))
    assert_same(converted, x, edges)
    assert accelerate(converted[1]) == []
    assert len(accelerate(converted[0])) == 2 * len(edges)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler reads it at a graph break.
@pytest.mark.parametrize("name", ["SAGE", "GCN", "GAT", "PNA"])
def test_compiled(name):
    stock, ours = twins(LAYERS[name]())
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=name in ("SAGE", "PNA"))
    for _ in range(2):
        assert_same((stock, compiled), features(), graph())


@pytest.mark.parametrize("name", ["SAGE", "GCN", "GAT"])
def test_transforms_and_checkpoints(name):
    x, edges = features(), graph()

    def derivatives(model):
        leaf = x.clone().requires_grad_()
        saved_less = checkpoint(model, leaf, edges, use_reentrant=False)
        by_func = torch.func.grad(lambda x: model(x, edges).sin().sum())(x)
        batched = torch.vmap(model, (0, None))(torch.stack([x, -x]), edges)
        return torch.autograd.grad(saved_less.sum(), leaf), by_func, batched

    torch.testing.assert_close(*map(derivatives, twins(Stack(name))))


@each_layer
def test_second_derivatives_are_right_or_refused(name):
    x, edges = features().requires_grad_(), graph()

    def second(model):
        (first,) = torch.autograd.grad(model(x, edges).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    stock, ours = twins(Stack(name))
    if name in ("GAT", "GATv2", "PNA"):
        with pytest.raises(NotImplementedError, match="second derivative"):
            second(ours)
    else:
        torch.testing.assert_close(second(ours), second(stock))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # PyG's own
def test_the_graphsage_example_follows_the_stock_model(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/graphsage.py", run_name="__main__")
    assert "follows the stock model" in capsys.readouterr().out
