"""GCN and GAT, for the work on every edge that they do outside `propagate`.

The classes keep the originals' names. Each repeats a few lines of its original, so it is used only
if the two agree on a small graph.
"""

import inspect
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric import nn as original
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from tilewright import Graph, ScatterPlan, scatter_softmax
from tilewright.torch._accelerate.pyg import aggregations, fusion
from tilewright.torch._accelerate.pyg.memory import remembered
from tilewright.torch._accelerate.pyg.operands import (
    LEAST_VALUES,
    are_floats,
    is_eager,
    is_worth_sorting,
    plain_edges,
    plain_index,
)
from tilewright.torch._accelerate.pyg.reductions import graph_of, reduce_nodes

_NORMALISATION_COST = 128
"""Remembering GCN's normalisation pays for as many edges as sorting does at this width."""
_SOFTMAX_COST = 8
"""A logit takes PyG's softmax about as long as this many values of a message take its sum."""


class _Replacement(original.MessagePassing):
    options: ClassVar[str]
    """The parameters of the original's constructor that this class knows of."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(layer)(...)` makes a stock layer, as it did before the layer was switched."""
        self.__class__ = type(self).__bases__[-1]
        type(self).__init__(self, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # PyG generates code for the layer's class here, which for a subclass ignores `explain`.
        ours = type(self)
        self.__class__ = ours.__bases__[-1]
        self.__setstate__(state)
        self.__class__ = ours


def _normalised_graph(
    edges: Tensor, nodes: int, improved: bool, self_loops: bool, flow: str, dtype: torch.dtype
) -> tuple[Graph[Tensor], Tensor]:
    edges, weight = gcn_norm(edges, None, nodes, improved, self_loops, flow, dtype)
    return graph_of(edges, flow, nodes, nodes), weight


class GCNConv(_Replacement, original.GCNConv):
    """Adds a graph's self-loops and normalises it once, and not in every call."""

    options = "in_channels out_channels improved cached add_self_loops normalize bias"

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if (edges := self._edges_to_normalise(x, edge_index, edge_weight)) is None:
            stock: Tensor = super().forward(x, edge_index, edge_weight)
            return stock
        settings = x.shape[-2], self.improved, self.add_self_loops, self.flow, x.dtype
        if edge_weight is None and is_worth_sorting(edges.shape[1], self._width(x)):
            graph, weight = remembered(self, _normalised_graph, edges, *settings)
            out = reduce_nodes(self.lin(x), x.ndim - 2, graph, "sum", weight)
        else:  # `propagate` remembers the graph apart, so new weights do not sort it again.
            edges, weight = remembered(self, gcn_norm, edges, edge_weight, *settings)
            out = self.propagate(edges, x=self.lin(x), edge_weight=weight)
        return out if self.bias is None else out + self.bias

    def _width(self, x: Tensor) -> int:
        """A narrow last layer counts as wide, since it finds the graph sorted by the one before."""
        return max(x.size(-1), int(self.out_channels))

    def _edges_to_normalise(self, x: object, edge_index: object, weight: object) -> Tensor | None:
        """The edges, if an earlier call's normalisation could serve this one, and would pay."""
        if not (is_eager() and isinstance(x, Tensor) and isinstance(edge_index, Tensor)):
            return None
        if not is_worth_sorting(edge_index.numel() // 2, max(self._width(x), _NORMALISATION_COST)):
            return None
        if not (are_floats(x) and self.normalize) or self.cached:
            return None
        if weight is not None and (not are_floats(weight) or weight.requires_grad):
            return None
        if x.ndim < 2 or self.node_dim not in (-2, x.ndim - 2):
            return None
        is_fused = fusion.fusible_reduction(self) == "sum" and "message" not in vars(self)
        return plain_edges(edge_index, x) if is_fused else None


def _softmax_in_pytorch(logits: Tensor, index: Tensor, nodes: int) -> Tensor:
    """PyG's formula, but a node whose logits are all -Inf gets zeros, and not NaN."""
    spread = index.unsqueeze(1).expand_as(logits)
    # Such a node keeps the finite start as its largest logit, so all its powers are 0.
    largest = logits.new_full((nodes, logits.size(1)), torch.finfo(logits.dtype).min)
    largest.scatter_reduce_(0, spread, logits.detach(), "amax")
    powers = (logits - largest.index_select(0, index)).exp()
    totals = powers.new_zeros(largest.shape).index_add_(0, index, powers)
    return powers / (totals + (totals == 0)).index_select(0, index)


def _softmax(layer: nn.Module, logits: Tensor, index: Tensor, nodes: int) -> Tensor:
    """The softmax over each node's edges, of logits that are [edges, heads]."""
    if is_eager() and is_worth_sorting(logits.size(0), _SOFTMAX_COST * logits.size(1)):
        plain = plain_index(index, 1, logits) if are_floats(logits) else None
        # `scatter_softmax` would give NaN to a node whose logits are all -Inf.
        if plain is not None and logits.detach().min() > -torch.inf:
            return scatter_softmax(logits, remembered(layer, ScatterPlan, plain, int(nodes)), 0)
    return _softmax_in_pytorch(logits, index, nodes)


def _by_head(layer: original.MessagePassing, edge_attr: Tensor) -> Tensor:
    projected: Tensor = layer.lin_edge(edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr)
    return projected.view(-1, layer.heads, layer.out_channels)


_GAT_OPTIONS = (
    "in_channels out_channels heads concat negative_slope dropout add_self_loops edge_dim "
    "fill_value bias residual"
)


class GATConv(_Replacement, original.GATConv):
    options = _GAT_OPTIONS

    def edge_update(
        self,
        alpha_j: Tensor,
        alpha_i: Tensor | None,
        edge_attr: Tensor | None,
        index: Tensor,
        ptr: Tensor | None,
        dim_size: int,
    ) -> Tensor:
        logits = alpha_j if alpha_i is None else alpha_j + alpha_i
        if index.numel() == 0:
            return logits
        if edge_attr is not None and self.lin_edge is not None:
            logits = logits + (_by_head(self, edge_attr) * self.att_edge).sum(-1)
        logits = functional.leaky_relu(logits, self.negative_slope)
        alpha = _softmax(self, logits, index, dim_size)
        return functional.dropout(alpha, self.dropout, self.training)


class GATv2Conv(_Replacement, original.GATv2Conv):
    options = f"{_GAT_OPTIONS} share_weights"

    def edge_update(
        self,
        x_j: Tensor,
        x_i: Tensor,
        edge_attr: Tensor | None,
        index: Tensor,
        ptr: Tensor | None,
        dim_size: int,
    ) -> Tensor:
        pairs = x_i + x_j if edge_attr is None else x_i + x_j + _by_head(self, edge_attr)
        logits = (functional.leaky_relu(pairs, self.negative_slope) * self.att).sum(-1)
        alpha = _softmax(self, logits, index, dim_size)
        return functional.dropout(alpha, self.dropout, self.training)


_REPLACEMENTS = {ours.__bases__[-1]: ours for ours in _Replacement.__subclasses__()}


@cache
def _agrees_with_original(ours: type[_Replacement]) -> bool:
    """Whether this PyG's layer has only options that we know, and computes what our class does."""
    stock = ours.__bases__[-1]
    if not set(inspect.signature(stock).parameters) <= {*ours.options.split(), "kwargs"}:
        return False
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        layer = stock(3, 2, **({"heads": 2, "edge_dim": 1} if "heads" in ours.options else {}))
        x, edges = torch.randn(4, 3).double(), torch.tensor([[0, 0, 1, 2, 2], [1, 2, 1, 0, 1]])
        # With fewer edges, our GCN would only call the original.
        edges = edges.repeat(1, LEAST_VALUES // _NORMALISATION_COST // 5 + 1)
        calls = [(x, edges), (x, edges, torch.rand(edges.size(1)).double())]
        want = [layer.double()(*call) for call in calls]
        fusion.attach(layer)
        aggregations.switch(layer.aggr_module)
        layer.__class__ = ours
        try:
            return all(map(torch.allclose, [layer(*call) for call in calls], want))
        except (AttributeError, TypeError):  # A later PyG has renamed something.
            return False


def switch(layer: nn.Module) -> None:
    """Switches a stock GCN or GAT layer. Any other layer, or a subclass, stays as it is."""
    ours = _REPLACEMENTS.get(type(layer))
    if ours is not None and _agrees_with_original(ours):
        layer.__class__ = ours
