"""`Graph` and `aggregate`, for edges and features that are laid out as PyG has them."""

import torch
from torch import Tensor

from tilewright import Graph, aggregate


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
