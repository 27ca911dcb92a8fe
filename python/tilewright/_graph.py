"""Message passing: a graph that is sorted once, and the reduction over each node's neighbours."""

import contextlib
import sys
from typing import TYPE_CHECKING, Generic, cast

import numpy as np

from tilewright import _core
from tilewright._adapter import is_torch_tensor, to_numpy, to_torch
from tilewright._dispatch import routed
from tilewright._types import Array, Device, GraphParts, HeldKind, SameKind, Tensor

if TYPE_CHECKING:
    import torch

_sort_graph = routed(_core.sort_graph, differentiable=False)
_aggregate = routed(_core.aggregate)


def _outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """Autograd cannot save a tensor made in inference mode, and a graph may outlive that mode."""
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    mode: contextlib.AbstractContextManager[object] = torch.inference_mode(False)
    return mode


class Graph(Generic[HeldKind]):
    """The edges source[e] -> target[e], sorted once for `aggregate` and its backward pass.

    It holds a copy of the edges, on their device. Edges may repeat and come in any order.

    Args:
        source: int32 or int64, [num_edges], such as PyTorch Geometric's `edge_index[0]`.
        target: The same for the other end of each edge.
        num_sources: The number of nodes that may send, which is the length of `x`.
        num_targets: The number of nodes that may receive, which is the length of the result.

    Raises:
        IndexError: A node is out of range. A GPU drops that edge, and the error comes from
            `synchronize()` or a later call there.
    """

    # The counts are only the shapes of these tensors. torch.compile lets shapes vary between calls,
    # but would compile anew for each value of an integer that a module holds.
    __slots__ = ("_parts",)

    def __init__(
        self, source: HeldKind, target: HeldKind, num_sources: int, num_targets: int
    ) -> None:
        with _outside_inference_mode():
            self._parts: GraphParts = _sort_graph(source, target, num_sources, num_targets)

    @property
    def num_sources(self) -> int:
        return len(self._parts[0]) - 1

    @property
    def num_targets(self) -> int:
        return len(self._parts[1]) - 1

    @property
    def num_edges(self) -> int:
        return len(self._parts[2][0])

    def to(self, device: Device) -> "Graph[torch.Tensor]":
        """The same graph in PyTorch tensors on `device`. If it has to move, it is sorted anew."""
        links = self._parts[2]
        if is_torch_tensor(links) and links.device == links.new_empty(0, device=device).device:
            return cast("Graph[torch.Tensor]", self)
        source, target = to_torch(self._given_edges(), device)
        return Graph(source, target, self.num_sources, self.num_targets)

    def _given_edges(self) -> Array:
        """The sources and the targets in their first order, as the two rows of an array."""
        links = to_numpy(self._parts[2])
        edges = np.empty(links.shape[:2], links.dtype)
        np.put_along_axis(edges, links[..., 1], links[..., 0], axis=1)
        return edges

    def __reduce__(self) -> tuple[type, tuple[Tensor, Tensor, int, int]]:
        # Kernels trust the sorted form, so a pickle holds the edges, which loading checks again.
        links, edges = self._parts[2], self._given_edges()
        source, target = to_torch(edges, links.device) if is_torch_tensor(links) else edges
        return type(self), (source, target, self.num_sources, self.num_targets)

    def __repr__(self) -> str:
        return (
            f"Graph(num_sources={self.num_sources}, num_targets={self.num_targets}, "
            f"num_edges={self.num_edges})"
        )


def aggregate(
    x: SameKind, graph: Graph[Tensor], *, reduce: str = "sum", weight: SameKind | None = None
) -> SameKind:
    """Reduces the rows of each node's neighbours, without ever storing a row for each edge.

        out[t] = reduce(weight[e] * x[s], for each edge e from s to t), or 0 if there is none

    Args:
        x: [num_sources, ...], in float64, float32, float16 or bfloat16.
        graph: The edges, on the device of `x`.
        reduce: "sum", "mean", "min" or "max". A mean divides by the number of edges.
        weight: In the dtype of `x`, and the order in which the graph was given its edges. It is
            [num_edges], or [num_edges, heads] for an `x` of [num_sources, heads, ...].

    Returns:
        [num_targets, ...], in the dtype of `x`. Its gradient flows to `x` and `weight`.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"aggregate: graph must be a tilewright.Graph, got {type(graph).__name__}")
    return _aggregate(x, graph._parts, reduce, weight)
