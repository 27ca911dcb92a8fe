"""Every other layer of PyTorch Geometric that needs no further package keeps its results."""

import pytest
import torch
from torch.nn import Linear

from pyg_support import (
    EDGES,
    NODES,
    WIDTH,
    admit_small_graphs,
    assert_same,
    features,
    gnn,
    graph,
    spy,
    twins,
)

W = WIDTH

# A layer's name, the arguments of its constructor, and the kinds of argument of its call.
FUSED = [
    ("APPNP", (2, 0.1), "x edges weights"),
    ("ARMAConv", (W, W, 2, 2), "x edges weights"),
    ("AntiSymmetricConv", (W,), "x edges"),
    ("ChebConv", (W, W, 3), "x edges weights"),
    ("ClusterGCNConv", (W, W), "x edges"),
    ("DirGNNConv", (gnn.SAGEConv(W, W),), "x edges"),
    ("GCN2Conv", (W, 0.1), "x x edges weights"),
    ("GPSConv", (W, gnn.GCNConv(W, W)), "x edges"),
    ("GatedGraphConv", (W, 2), "x edges weights"),
    ("LGConv", (), "x edges weights"),
    ("LabelPropagation", (2, 0.5), "x edges"),
    ("MFConv", (W, W), "x edges"),
    ("MixHopConv", (W, W), "x edges weights"),
    ("PDNConv", (W, W, 3, 5), "x edges attributes"),
    ("SGConv", (W, W, 2), "x edges weights"),
    ("SSGConv", (W, W, 0.1, 2), "x edges weights"),
    ("SignedConv", (W, W, True), "x edges edges"),
    ("SimpleConv", (), "x edges weights"),
    ("TAGConv", (W, W), "x edges weights"),
    ("WLConvContinuous", (), "x edges weights"),
]
SCATTERED = [
    ("AGNNConv", (), "x edges"),
    ("CGConv", (W, 3), "x edges attributes"),
    ("DNAConv", (W,), "history edges"),
    ("EdgeConv", (Linear(2 * W, W),), "x edges"),
    ("FAConv", (W,), "x x edges"),
    ("FeaStConv", (W, W, 2), "x edges"),
    ("FiLMConv", (W, W, 2), "x edges types"),
    ("GENConv", (W, W), "x edges"),
    ("GINEConv", (Linear(W, W), 0.0, False, 3), "x edges attributes"),
    ("GMMConv", (W, W, 3, 2), "x edges attributes"),
    ("GeneralConv", (W, W), "x edges"),
    ("HEATConv", (W, W, 2, 2, 2, 3, 2), "x edges node_types types attributes"),
    ("HypergraphConv", (W, W), "x edges"),
    ("LEConv", (W, W), "x edges weights"),
    ("NNConv", (W, W, Linear(3, W * W)), "x edges attributes"),
    ("PPFConv", (), "x points points edges"),
    ("PointGNNConv", (Linear(W, 3), Linear(W + 3, W), Linear(W, W)), "x points edges"),
    ("PointNetConv", (), "x points edges"),
    ("PointTransformerConv", (W, W), "x points edges"),
    ("RGATConv", (W, W, 2), "x edges types"),
    ("RGCNConv", (W, W, 2), "x edges types"),
    ("ResGatedGraphConv", (W, W), "x edges"),
    ("SuperGATConv", (W, W), "x edges"),
    ("TransformerConv", (W, W, 2), "x edges"),
]
ARGUMENTS = {
    "x": features,
    "edges": graph,
    "weights": lambda: features(EDGES).abs(),
    "attributes": lambda: features(EDGES, 3),
    "history": lambda: features(NODES, 2, W),
    "points": lambda: features(NODES, 3),
    "types": lambda: torch.arange(EDGES) % 2,
    "node_types": lambda: torch.arange(NODES) % 2,
}


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    admit_small_graphs(monkeypatch)
    torch.manual_seed(0)


@pytest.mark.parametrize("case", FUSED + SCATTERED, ids=lambda case: case[0])
def test_layer(case):
    name, settings, kinds = case
    pair = twins(getattr(gnn, name)(*settings).eval())
    with spy("aggregations", "remembered") as scatters, spy("reductions", "aggregate") as passes:
        for _ in range(2):
            assert_same(pair, *(ARGUMENTS[kind]() for kind in kinds.split()))
    assert scatters.called == (case in SCATTERED)
    assert scatters.called or passes.called


@pytest.mark.parametrize("name", ["HANConv", "HGTConv"])
def test_heterogeneous_layer(name):
    x = {"a": features(), "b": features(7, W)}
    edges = {("a", "to", "b"): graph(NODES, 7), ("b", "to", "a"): graph(7, NODES)}
    assert_same(twins(getattr(gnn, name)(W, W, (list(x), list(edges)), heads=2)), x, edges)
