"""tilewright's reductions over a graph's nodes, with PyG's layouts and its results at the edges."""

import torch
from torch import Tensor

from tilewright import Graph, ScatterPlan, aggregate, gather_coo, scatter_max, scatter_softmax


def graph_of(edges: Tensor, flow: str, num_sources: int, num_targets: int) -> Graph[Tensor]:
    source, target = edges if flow == "source_to_target" else reversed(edges.unbind())
    return Graph(source, target, num_sources, num_targets)


def graph_of_messages(index: Tensor, num_targets: int) -> Graph[Tensor]:
    """The graph in which each message is a source with one edge."""
    messages = torch.arange(len(index), dtype=index.dtype, device=index.device)
    return Graph(messages, index, len(index), num_targets)


def reduce_nodes(
    x: Tensor, axis: int, graph: Graph[Tensor], reduce: str, weight: Tensor | None = None
) -> Tensor:
    """`aggregate` along any axis."""
    if weight is not None:  # Under autocast the two differ, and their product is the wider.
        dtype = torch.promote_types(x.dtype, weight.dtype)
        x, weight = x.to(dtype), weight.to(dtype)
    if axis == 0:
        return aggregate(x, graph, reduce=reduce, weight=weight)
    out = aggregate(x.movedim(axis, 0), graph, reduce=reduce, weight=weight)
    return out.movedim(0, axis).contiguous()


def masked_softmax(logits: Tensor, groups: ScatterPlan[Tensor]) -> Tensor:
    """A softmax within groups of rows, which gives zeros to a group whose logits are all -Inf."""
    if logits.detach().min() > -torch.inf:
        return scatter_softmax(logits, groups, 0)
    largest, _ = scatter_max(logits.detach(), groups, 0)
    is_masked = gather_coo(largest, groups) == -torch.inf
    return scatter_softmax(logits.masked_fill(is_masked, 0), groups, 0).masked_fill(is_masked, 0)
